// Finds races. Work runs when it is issued, and vector clocks tell what a real card would have been free to reorder.

#include <ATen/core/Tensor.h>

#include <list>
#include <mutex>

namespace order {

struct Clock : std::vector<int64_t> {  // for each stream, how many of its kernels are known to come first
  int64_t of(size_t stream) const { return stream < size() ? data()[stream] : 0; }
  void join(const Clock& other) {
    if (size() < other.size()) resize(other.size());
    for (size_t at = 0; at < other.size(); at++) data()[at] = std::max(data()[at], other.data()[at]);
  }
};

struct Use {  // of a range of a block's bytes, by one kernel
  const char* kernel;
  int64_t stream, time, first, end;
  bool writes, is_of_last_owner = false;

  bool precedes(const Clock& clock) const { return clock.of(stream) >= time; }
  bool conflicts(const Use& other) const { return (writes || other.writes) && first < other.end && other.first < end; }
  bool replaces(const Use& old) const { return stream == old.stream && first <= old.first && old.end <= end && writes >= old.writes; }
};

struct Block {
  int64_t stream;  // it was allocated on this one
  std::vector<int64_t> recorded;
  std::vector<Use> uses;
};

constexpr char IN_FLIGHT = '\xff';  // NaN in every float type

struct Transfer {  // A non_blocking copy, whose pinned end the host must leave alone until it has waited.
  Use use;
  c10::Storage pinned;
  std::string values;

  char* bytes() const { return (char*)pinned.mutable_data() + use.first; }
};

// Never destroyed, since tensors outlive static objects.
auto& lock = *new std::recursive_mutex;
auto& streams = *new std::vector<Clock>(1);
auto& host = *new Clock;
auto& communicators = *new std::unordered_map<const void*, Clock>;
auto& blocks = *new std::unordered_map<const void*, Block>;
auto& freed = *new std::list<Block>;  // those that another stream may still be using
auto& transfers = *new std::list<Transfer>;
auto& race = *new std::string;  // It stays, as CUDA's errors do, so that catching it does not save the job.
thread_local int64_t current_stream = 0;

void fail(const std::string& what) {
  std::lock_guard held(lock);
  race = "sim: race: " + what;
  TORCH_CHECK(false, race);
}

std::string describe(const Use& use) { return c10::str(use.kernel, " on stream ", use.stream, use.writes ? " writes" : " reads"); }

// Streams

int64_t new_stream() {
  std::lock_guard held(lock);
  return streams.emplace_back(), streams.size() - 1;
}

Clock clock_of(int64_t stream) {
  std::lock_guard held(lock);
  return streams.at(stream).join(host), streams[stream];
}

void stream_waits(int64_t stream, const Clock& clock) {
  std::lock_guard held(lock);
  streams.at(stream).join(clock);
}

void finish_transfers(const std::function<bool(const Transfer&)>& is_due) {
  std::list<Transfer> due;  // freeing a storage may need the GIL, so these outlive the lock
  std::lock_guard held(lock);
  for (auto at = transfers.begin(); at != transfers.end();)
    if (auto one = at++; is_due(*one)) due.splice(due.end(), transfers, one);
  for (const auto& one : due) {
    const std::string_view found(one.bytes(), one.values.size());
    if (one.use.writes ? found.find_first_not_of(IN_FLIGHT) != found.npos : found != one.values)
      fail(describe(one.use) + " pinned memory that the host changed before it had waited");
    if (one.use.writes) one.values.copy(one.bytes(), one.values.size());
  }
}

void host_waits(const Clock& clock) {
  {
    std::lock_guard held(lock);
    host.join(clock);
  }
  finish_transfers([](auto& one) { return one.use.precedes(host); });
}

// Memory. A caching allocator may hand out a block again as soon as it is freed, to the stream that it came from.

void allocated(const void* data) {
  std::lock_guard held(lock);
  Block& block = blocks[data] = {current_stream};
  for (Block& old : freed) {
    if (old.stream != current_stream) continue;
    std::erase_if(old.uses, [now = clock_of(old.stream)](auto& use) { return use.precedes(now); });
    for (const Use& use : old.uses) block.uses.push_back({use.kernel, use.stream, use.time, 0, INT64_MAX, use.writes, true});
  }
  freed.remove_if([](auto& old) { return old.uses.empty(); });
}

void released(const void* data) {
  std::lock_guard held(lock);
  Block block = std::move(blocks.extract(data).mapped());
  std::erase_if(block.uses, [&](auto& use) {
    return use.is_of_last_owner || use.stream == block.stream || std::ranges::count(block.recorded, use.stream);
  });
  if (!block.uses.empty()) freed.push_back(std::move(block));
}

void record_stream(const void* data, int64_t stream) {
  std::lock_guard held(lock);
  if (auto found = blocks.find(data); found != blocks.end() && !std::ranges::count(found->second.recorded, stream))
    found->second.recorded.push_back(stream);
}

struct Kernel {  // One launch on the current stream. A collective also runs after the last one of its communicator.
  const char* name;
  Clock now;

  explicit Kernel(const char* name, const void* communicator = nullptr) : name(name) {
    std::lock_guard held(lock);
    TORCH_CHECK(race.empty(), race);
    Clock& clock = streams[current_stream];
    clock.join(host);
    if (communicator) clock.join(communicators[communicator]);
    if (clock.size() <= current_stream) clock.resize(current_stream + 1);
    clock[current_stream]++;
    now = clock;
    if (communicator) communicators[communicator] = now;
  }

  Use use_of(const at::Tensor& tensor, bool writes) const {
    int64_t first = tensor.storage_offset(), last = first, size = tensor.itemsize();
    for (int64_t dim = 0, dims = tensor.dim(); dim < dims; dim++) last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
    return {name, current_stream, now.of(current_stream), first * size, (last + 1) * size, writes};
  }

  void check(const Use& use, const Use& old) const {
    if (old.precedes(now) || !use.conflicts(old)) return;
    fail(describe(use) + (old.is_of_last_owner ? " memory that may be a freed tensor's, which " + describe(old) + ", with no record_stream or wait"
                                               : " what " + describe(old) + ", with no wait between them"));
  }

  void touches(const at::Tensor& tensor, bool writes) const {
    if (!tensor.is_privateuseone() || !tensor.numel()) return;
    std::lock_guard held(lock);
    auto found = blocks.find(tensor.storage().data());
    if (found == blocks.end()) return;
    const Use use = use_of(tensor, writes);
    auto& uses = found->second.uses;
    for (const Use& old : uses) check(use, old);
    std::erase_if(uses, [&](auto& old) { return old.precedes(host) || (old.is_of_last_owner ? old.precedes(now) : use.replaces(old)); });
    uses.push_back(use);
  }

  void touches_host(const at::Tensor& tensor, bool writes) const {  // It needs the bytes of earlier copies, or replaces them.
    const Use use = use_of(tensor, writes);
    finish_transfers([&](auto& one) { return one.pinned.is_alias_of(tensor.storage()) && use.conflicts(one.use) && (check(use, one.use), true); });
  }

  void leaves_in_flight(const at::Tensor& tensor, bool writes) const {
    Transfer transfer{use_of(tensor, writes), tensor.storage(), std::string((const char*)tensor.const_data_ptr(), tensor.nbytes())};
    if (writes) std::memset(transfer.bytes(), IN_FLIGHT, tensor.nbytes());
    std::lock_guard held(lock);
    transfers.push_back(std::move(transfer));
  }
};

}  // namespace order
