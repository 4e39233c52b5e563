// A libcuda.so.1 that runs on the host, with the real kernels compiled into it.
//
// It lets the real cuda-bindings drive our GPU pipeline on any machine. That tests our arguments,
// ordering and clean-up, and nothing about a GPU. Queued work runs as late as the rules allow, and
// memory starts and ends as rubbish, so a missing wait or an early free gives a wrong result.
//
// Graph capture follows the driver's rules. Each of these fails, and invalidates the capture:
// - waiting for the whole device, from any thread and in any mode;
// - waiting for a stream that is being captured;
// - allocating, freeing or waiting in a thread whose capture mode forbids it;
// - making a captured stream wait for an event from outside the capture;
// - ending a capture while work on another of its streams is not joined.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#define __device__
#define __global__
static struct { unsigned x, y; } blockIdx, blockDim, threadIdx;
#include "pipeline.cu"

namespace {
enum { OK = 0, INVALID = 1, OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NOT_FOUND = 500 };
enum { ILLEGAL_STATE = 401, UNSUPPORTED = 900, INVALIDATED = 901, UNJOINED = 904, ISOLATION = 905 };
enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };
using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Nodes = std::set<size_t>;  // places in a graph
struct Stream;
struct Capture {
  Stream* origin;
  Mode mode;
  std::thread::id thread = std::this_thread::get_id();
  Graph graph{};
  bool invalid = false;
};
struct Stream {
  std::deque<Work> queue;
  size_t done = 0;
  std::shared_ptr<Capture> capture;
  Nodes awaited;  // the captured work that its next work comes after
  void runTo(size_t count) {
    while (done < count) {
      Work work = std::move(queue.front());
      queue.pop_front(), ++done;
      work();
    }
  }
  size_t queued() const { return done + queue.size(); }
};
struct Event { Stream* stream = nullptr; size_t count = 0; std::shared_ptr<Capture> capture{}; Nodes awaited{}; };
struct Block { size_t size; bool device; };

std::recursive_mutex mutex;
Stream legacy;
std::set<Stream*> streams{&legacy};
std::map<char*, Block> blocks;
size_t used = 0;
const size_t total = size_t(1) << 28;
thread_local int contexts = 0;
thread_local Mode threadMode = GLOBAL;

const char* errorName(int error) {
  return error == UNSUPPORTED   ? "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"
         : error == INVALIDATED ? "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"
                                : nullptr;
}
Stream* find(Stream* stream) { return uintptr_t(stream) <= 2 ? &legacy : stream; }
int invalidate(Capture& capture, int error) { return capture.invalid = true, error; }
int push(Stream* stream, Work work) {
  stream = find(stream);
  if (!stream->capture) return stream->queue.push_back(work), OK;
  if (stream->capture->invalid) return INVALIDATED;
  stream->awaited.insert(stream->capture->graph.size());
  return stream->capture->graph.push_back(work), OK;
}
int wait(Stream* stream) {
  stream = find(stream);
  if (stream->capture) return invalidate(*stream->capture, UNSUPPORTED);
  return stream->runTo(stream->queued()), OK;
}
int waitForDevice() {
  int result = OK;
  for (auto stream : streams) result = wait(stream) ?: result;
  return result;
}
int unsafeCall() {
  int result = OK;
  for (auto stream : streams)
    if (const auto& capture = stream->capture; capture && threadMode != RELAXED) {
      const bool own = capture->thread == std::this_thread::get_id();
      if (own ? capture->mode != RELAXED : capture->mode == GLOBAL && threadMode == GLOBAL)
        result = invalidate(*capture, UNSUPPORTED);
    }
  return result;
}
int record(Event* event, Stream* stream) {
  if (stream->capture && stream->capture->invalid) return INVALIDATED;
  return *event = {stream, stream->queued(), stream->capture, stream->awaited}, OK;
}
int waitForEvent(Stream* stream, const Event& event) {
  if (stream->capture && stream->capture != event.capture) return invalidate(*stream->capture, ISOLATION);
  if (!event.capture) return push(stream, [event] { event.stream->runTo(event.count); });
  if (event.capture->invalid) return INVALIDATED;
  stream->capture = event.capture;
  return stream->awaited.insert(event.awaited.begin(), event.awaited.end()), OK;
}
int endCapture(Stream* origin, Graph** out) {
  const auto capture = origin->capture;
  *out = nullptr;
  if (!capture || capture->origin != origin) return ILLEGAL_STATE;
  const bool joined = origin->awaited.size() == capture->graph.size();
  for (auto stream : streams)
    if (stream->capture == capture) stream->capture = nullptr, stream->awaited.clear();
  if (capture->invalid) return INVALIDATED;
  if (!joined) return UNJOINED;
  return *out = new Graph(capture->graph), OK;
}
bool within(char* address, size_t size, bool device) {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return false;
  auto& [start, block] = *--after;
  return block.device == device && address + size <= start + block.size;
}
int allocate(char** out, size_t size, bool device) {
  if (int error = unsafeCall()) return error;
  if (device && used + size > total) return OUT_OF_MEMORY;
  *out = static_cast<char*>(memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xA5, size));
  blocks[*out] = {size, device}, used += device * size;
  return OK;
}
int release(char* address) {
  if (int error = unsafeCall()) return error;
  if (!blocks.count(address)) return INVALID;
  auto [size, device] = blocks[address];
  memset(address, 0x5A, size), free(address), blocks.erase(address), used -= device * size;
  return OK;
}
int copy(char* to, char* from, size_t size, Stream* stream, bool upload) {
  if (!within(upload ? to : from, size, true)) return INVALID;
  push(stream, [=] { memcpy(to, from, size); });
  return within(upload ? from : to, size, false) ? OK : wait(stream);  // pageable memory waits
}

using Kernel = std::function<Work(void**)>;
template <typename... A, size_t... I>
Work withArguments(void (*kernel)(A...), void** arguments, std::index_sequence<I...>) {
  return [kernel, values = std::tuple{*static_cast<A*>(arguments[I])...}] { std::apply(kernel, values); };
}
template <typename... A>
Kernel wrap(void (*kernel)(A...)) {
  return [=](void** arguments) { return withArguments(kernel, arguments, std::index_sequence_for<A...>{}); };
}
std::map<std::string, Kernel> kernels{{"preprocess", wrap(preprocess)}, {"winners", wrap(winners)}, {"mask", wrap(mask)}};

#define ANYWHERE(name, parameters, ...) \
  {#name, reinterpret_cast<void*>(+[] parameters -> int { std::lock_guard lock(mutex); __VA_ARGS__; return OK; })}
#define IN_CONTEXT(name, parameters, ...) ANYWHERE(name, parameters, if (!contexts) return NO_CONTEXT; __VA_ARGS__)

const std::map<std::string, void*> functions{
    ANYWHERE(cuInit, (unsigned)),
    ANYWHERE(cuDriverGetVersion, (int* out), *out = 13000),
    ANYWHERE(cuGetErrorName, (int error, const char** out), *out = errorName(error)),
    ANYWHERE(cuDeviceGetCount, (int* out), *out = 1),
    ANYWHERE(cuDeviceGet, (int* out, int index), *out = index),
    ANYWHERE(cuDeviceGetName, (char* out, int, int), strcpy(out, "Emulated GPU")),
    ANYWHERE(cuDeviceGetAttribute, (int* out, int which, int), *out = which == 75 ? 8 : 9),
    ANYWHERE(cuDevicePrimaryCtxRetain, (void** out, int), *out = &used),
    ANYWHERE(cuCtxPushCurrent, (void*), ++contexts),
    IN_CONTEXT(cuCtxPopCurrent, (void** out), *out = &used, --contexts),
    IN_CONTEXT(cuCtxSynchronize, (), return waitForDevice()),
    IN_CONTEXT(cuMemGetInfo, (size_t* spare, size_t* all), *spare = total - used, *all = total),
    IN_CONTEXT(cuMemAlloc, (char** out, size_t size), return allocate(out, size, true)),
    IN_CONTEXT(cuMemHostAlloc, (char** out, size_t size, unsigned), return allocate(out, size, false)),
    IN_CONTEXT(cuMemFree, (char* address), return release(address)),
    IN_CONTEXT(cuMemFreeHost, (char* address), return release(address)),
    IN_CONTEXT(cuPointerGetAttribute, (int* out, int, char* at), if (!within(at, 1, true)) return INVALID; *out = 0),
    IN_CONTEXT(cuMemsetD8Async, (char* to, unsigned char value, size_t size, Stream* s), return push(s, [=] { memset(to, value, size); })),
    IN_CONTEXT(cuMemcpyHtoDAsync, (char* to, char* from, size_t size, Stream* s), return copy(to, from, size, s, true)),
    IN_CONTEXT(cuMemcpyDtoHAsync, (char* to, char* from, size_t size, Stream* s), return copy(to, from, size, s, false)),
    IN_CONTEXT(cuMemcpyDtoDAsync, (char* to, char* from, size_t size, Stream* s), return within(to, size, true) && within(from, size, true) ? push(s, [=] { memcpy(to, from, size); }) : INVALID),
    IN_CONTEXT(cuStreamCreate, (Stream** out, unsigned), streams.insert(*out = new Stream)),
    IN_CONTEXT(cuStreamDestroy, (Stream* s), wait(s), streams.erase(s)),
    IN_CONTEXT(cuStreamSynchronize, (Stream* s), return unsafeCall() ?: wait(s)),
    IN_CONTEXT(cuStreamWaitEvent, (Stream* s, Event* event, unsigned), return waitForEvent(find(s), *event)),
    IN_CONTEXT(cuEventCreate, (Event** out, unsigned), *out = new Event),
    IN_CONTEXT(cuEventDestroy, (Event* event), delete event),
    IN_CONTEXT(cuEventRecord, (Event* event, Stream* s), return record(event, find(s))),
    IN_CONTEXT(cuEventSynchronize, (Event* event), if (int error = unsafeCall()) return error; event->stream->runTo(event->count)),
    IN_CONTEXT(cuStreamBeginCapture, (Stream* s, Mode mode), if (s->capture) return ILLEGAL_STATE; s->capture.reset(new Capture{s, mode})),
    IN_CONTEXT(cuStreamEndCapture, (Stream* s, Graph** out), return endCapture(s, out)),
    ANYWHERE(cuThreadExchangeStreamCaptureMode, (Mode* mode), std::swap(*mode, threadMode)),
    IN_CONTEXT(cuGraphInstantiateWithFlags, (Graph** out, Graph* graph, unsigned long long), *out = new Graph(*graph)),
    IN_CONTEXT(cuGraphDestroy, (Graph* graph), delete graph),
    IN_CONTEXT(cuGraphExecDestroy, (Graph* graph), delete graph),
    IN_CONTEXT(cuGraphLaunch, (Graph* graph, Stream* s), for (auto& work : *graph) push(s, work)),
    IN_CONTEXT(cuLaunchHostFunc, (Stream* s, void (*function)(void*), void* data), return push(s, [=] { function(data); })),
    IN_CONTEXT(cuModuleLoadData, (void** out, const char* ptx), *out = &kernels; if (!strstr(ptx, ".entry")) return INVALID),
    IN_CONTEXT(cuModuleUnload, (void*)),
    IN_CONTEXT(cuModuleGetFunction, (Kernel** out, void*, const char* name), *out = &kernels.at(name)),
    IN_CONTEXT(cuLaunchKernel,
               (Kernel* kernel, unsigned columns, unsigned rows, unsigned, unsigned width, unsigned height,
                unsigned, unsigned, Stream* s, void** arguments, void**),
               return push(s, [=, thread = (*kernel)(arguments)] {
                 blockDim = {width, height};
                 for (unsigned y = 0; y < rows * height; ++y)
                   for (unsigned x = 0; x < columns * width; ++x)
                     blockIdx = {x / width, y / height}, threadIdx = {x % width, y % height}, thread();
               })),
};
}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** out, int, uint64_t, int*) {
  auto found = functions.find(name);
  *out = found == functions.end() ? nullptr : found->second;
  return *out ? OK : NOT_FOUND;
}
