"""Whatever a script does under `verify`, no real file changes, no server hears of it, and the script goes on."""

import contextlib
import hashlib
import http.server
import json
import os
import select
import socket
import sqlite3
import subprocess
import sys
import threading

import pytest

import stacks
from fsdp_compat.tools.verify import seal
from fsdp_compat.tools.verify.plan import Seal
from tests.tools.small_scripts import SHARDS, START, TINY, TRAINER, TRAINS

MEDDLES = """
import os, pathlib, shutil, sqlite3, subprocess, sys, huggingface_hub, numpy, pyarrow.parquet, tokenizers, wandb
trainer.push_to_hub()
if trainer.is_world_process_zero():
    huggingface_hub.HfApi().upload_folder(repo_id="team/model", folder_path="out")
    wandb.init(config={"rate": 3}).log({"loss": 1})
    assert wandb.config.rate == 3
    tokenizers.models.BPE().save("out")
    numpy.save("out/array.npy", numpy.ones(2))
    pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), "out/table.parquet")
    with sqlite3.connect("runs.db") as database:
        database.execute("delete from runs")
    torch.save({}, "out/last.pt")
    torch.save({}, f"{sys.argv[1]}/best.pt")
    assert torch.load(f"{sys.argv[1]}/best.pt") == {}
    with open("notes.txt", "a") as notes:
        notes.write(" and more")
    assert pathlib.Path("notes.txt").read_text() == "mine and more"
    os.replace("out/last.pt", "out/best.pt")
    os.rename("old", "older")
    shutil.rmtree("older")
    assert not os.path.exists("old/kept")
    subprocess.run(["rm", "notes.txt"], check=True)
    os.waitpid(os.posix_spawnp("rm", ["rm", "-f", f"{sys.argv[1]}/kept"], os.environ), 0)
"""
CALLS_OUT = """
import contextlib, socket, sys
for family, kind, address in [(2, 1, ("127.0.0.1", {tcp})), (2, 2, ("127.0.0.1", {udp})), (1, 1, {unix!r})]:
    with contextlib.suppress(OSError), socket.socket(family, kind) as line:
        line.connect(address)
        line.send(b"weights")
"""
DOWNLOADS = """
import huggingface_hub, urllib.request, urllib.error
assert open(huggingface_hub.hf_hub_download("team/model", "data.txt")).read() == "from the hub"
open(os.path.join(os.environ["HF_HOME"], "hub/models--team--other/blobs/kept"), "w").close()
open(os.path.join(os.environ["HF_HOME"], "checkpoint.pt"), "w").close()
try:
    urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/api/models/team/model/commit/main", b"weights")
except urllib.error.HTTPError as error:
    assert error.code == 403
"""


@pytest.fixture(params=[Seal.OVERLAY, Seal.LANDLOCK], ids=lambda one: one.value)
def each_seal(request, monkeypatch, tmp_path_factory):
    words = [sys.executable, "-m", seal.__name__, request.param.value, tmp_path_factory.mktemp("probe")]
    if (tried := subprocess.run(words, cwd=stacks.ROOT, capture_output=True, text=True)).returncode:
        pytest.skip(tried.stderr)
    monkeypatch.setattr(seal, "strongest", lambda: (request.param, ""))


def files_in(*folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    return {path: path.is_file() and path.read_bytes() for path in paths}


def fill(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def test_nothing_that_the_script_writes_or_deletes_is_real(each_seal, verify, script, tmp_path, tmp_path_factory):
    fill(tmp_path, "out/model.safetensors out/checkpoint-1/optimizer.pt out/checkpoint-2/optimizer.pt notes.txt")
    fill(tmp_path, "out/vocab.json out/array.npy out/table.parquet out/last.pt out/best.pt old/kept")
    fill(elsewhere := tmp_path_factory.mktemp("a,b: c"), "best.pt kept")
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.executescript("create table runs (score); insert into runs values (1)")
    arguments = "save_steps=3, save_total_limit=1, push_to_hub=True, report_to='wandb'"
    script(TRAINER.format(arguments=arguments, model=TINY) + MEDDLES)
    before = files_in(tmp_path, elsewhere)
    report = verify("--no-resume", "-m", "train", elsewhere)
    assert report.verdict == "same" and any("saved tensors" in part for part in report.compared)
    assert {"nothing for pushes to the Hub", "nothing for wandb"} <= set(report.stood_in)
    assert files_in(tmp_path, elsewhere) == before


@pytest.mark.long
@pytest.mark.parametrize("is_allowed", [False, True])
def test_the_script_reaches_servers_only_if_allowed(verify, script, tmp_path_factory, monkeypatch, is_allowed):
    monkeypatch.setattr(seal, "strongest", lambda: (Seal.LANDLOCK, ""))  # an overlay hides a socket's file anyway
    path = str(tmp_path_factory.mktemp("s") / "s")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(path, family=socket.AF_UNIX) as unix,
    ):
        udp.bind(("127.0.0.1", 0))
        calls = CALLS_OUT.format(tcp=tcp.getsockname()[1], udp=udp.getsockname()[1], unix=path)
        report = verify(*["--allow-network"] * is_allowed, script(START + SHARDS + TRAINS + calls))
        assert (report.status, len(select.select([tcp, udp, unix], [], [], 0)[0])) == (0, 3 * is_allowed)


@pytest.mark.long
def test_a_script_that_needs_a_server_is_told_the_flag(verify, script):
    with socket.create_server(("127.0.0.1", 0)) as server:
        upload = f"import socket; socket.create_connection({server.getsockname()})"
        report = verify(script(START + SHARDS + TRAINS + upload))
        assert not select.select([server], [], [], 0)[0]
    assert (report.status, report.blame) == (2, "verify")
    assert "--allow-network" in report.hints[-1] and "these agree" in report.compared[0]


def test_with_no_seal_it_runs_only_if_told_to(verify, script, monkeypatch, tmp_path):
    monkeypatch.setattr(seal, "strongest", lambda: (Seal.NONE, "no kernel"))
    script(START + SHARDS + TRAINS + "open('log.txt', 'w')")
    refused, told = verify("train.py"), verify("--unsealed", "train.py")
    assert refused.status == 2 and "--unsealed" in refused.reason
    assert told.status == 0 and "not sealed" in told.warnings[0] and not (tmp_path / "log.txt").exists()


@pytest.fixture
def hub():
    """A Hub whose one file lies on a storage server. Gives its address, and each request's method, path and token."""
    requests, data = [], b"from the hub"
    about = {"X-Repo-Commit": "c" * 40, "X-Linked-Etag": hashlib.sha256(data).hexdigest(), "X-Linked-Size": len(data)}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path, self.headers["Authorization"]))
            if not (is_stored := self.path == "/stored") and not self.path.endswith("/data.txt"):
                return self.send_error(404)
            self.send_response(200 if is_stored else 302)
            moved = about | {"Location": f"http://localhost:{server.server_port}/stored"}
            for name, value in ({"Content-Length": len(data)} if is_stored else moved).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data * is_stored)

        do_HEAD = do_POST = do_GET

        def log_message(self, *ignored):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.long
def test_only_downloads_reach_the_hub_and_enter_its_cache(each_seal, script, tmp_path, tmp_path_factory, hub):
    (address, requests), home = hub, tmp_path_factory.mktemp("home")
    fill(home, "checkpoint.pt hub/models--team--other/blobs/kept")
    before = files_in(home)
    script(START + SHARDS + DOWNLOADS + TRAINS)
    command = (
        "import sys; from fsdp_compat.__main__ import main; from fsdp_compat.tools.verify import plan, seal;"
        f"seal.strongest = lambda: (plan.Seal({seal.strongest()[0].value!r}), ''); sys.exit(main())"
    )
    env = {"PYTHONPATH": str(stacks.ROOT), "HF_ENDPOINT": address, "HF_HOME": str(home), "HF_TOKEN": "secret"}
    env |= {"HF_HUB_CACHE": str(home / "hub"), "no_proxy": "localhost,127.0.0.1"}
    words = [sys.executable, "-c", command, "verify", "--json", "--log", "train.py"]
    done = subprocess.run(words, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert json.loads(done.stdout)["verdict"] == "same", done.stdout + done.stderr
    assert {method for method, _, _ in requests} == {"HEAD", "GET"}
    assert [token for _, path, token in requests if path == "/stored"] == [None]  # once for all runs
    assert (home / "hub/models--team--model/snapshots" / ("c" * 40) / "data.txt").read_text() == "from the hub"
    assert {path: now for path, now in files_in(home).items() if "team--model" not in str(path)} == before
