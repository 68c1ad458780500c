"""The three ways in which ranks agree. Imports no torch at the top.

They meet in the store (`meetings`, on `rendezvous`), vote on the device (`votes`), or exchange objects (`agreement`).
"""
