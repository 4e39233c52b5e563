// A libcuda.so.1 that runs on the host, with the real kernels compiled into it.
//
// It lets the real cuda-bindings drive our GPU pipeline on any machine. That tests our arguments,
// ordering and clean-up, and nothing about a GPU. Queued work runs as late as the rules allow, and
// memory starts and ends as rubbish, so a missing wait or an early free gives a wrong result.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#define __device__
#define __global__
static struct { unsigned x, y; } blockIdx, blockDim, threadIdx;
#include "pipeline.cu"

namespace {
enum { OK = 0, INVALID = 1, OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NOT_FOUND = 500 };
using Work = std::function<void()>;
using Graph = std::vector<Work>;
struct Stream {
  std::deque<Work> queue;
  size_t done = 0;
  Graph* capture = nullptr;
  void runTo(size_t count) {
    while (done < count) {
      Work work = std::move(queue.front());
      queue.pop_front(), ++done;
      work();
    }
  }
  size_t queued() const { return done + queue.size(); }
};
struct Event { Stream* stream = nullptr; size_t count = 0; };
struct Block { size_t size; bool device; };

std::recursive_mutex mutex;
Stream legacy;
std::set<Stream*> streams{&legacy};
std::map<char*, Block> blocks;
size_t used = 0;
const size_t total = size_t(1) << 30;
thread_local int contexts = 0;

Stream* find(Stream* stream) { return uintptr_t(stream) <= 2 ? &legacy : stream; }
int push(Stream* stream, Work work) {
  stream = find(stream);
  stream->capture ? stream->capture->push_back(work) : stream->queue.push_back(work);
  return OK;
}
int wait(Stream* stream) {
  stream = find(stream);
  if (stream->capture) return INVALID;
  return stream->runTo(stream->queued()), OK;
}
bool within(char* address, size_t size, bool device) {
  auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return false;
  auto& [start, block] = *--after;
  return block.device == device && address + size <= start + block.size;
}
int allocate(char** out, size_t size, bool device) {
  if (device && used + size > total) return OUT_OF_MEMORY;
  *out = static_cast<char*>(memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xA5, size));
  blocks[*out] = {size, device}, used += device * size;
  return OK;
}
int release(char* address) {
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
std::map<std::string, Kernel> kernels{{"resize", wrap(resize)}, {"winners", wrap(winners)}, {"mask", wrap(mask)}};

#define ANYWHERE(name, parameters, ...) \
  {#name, reinterpret_cast<void*>(+[] parameters -> int { std::lock_guard lock(mutex); __VA_ARGS__; return OK; })}
#define IN_CONTEXT(name, parameters, ...) ANYWHERE(name, parameters, if (!contexts) return NO_CONTEXT; __VA_ARGS__)

const std::map<std::string, void*> functions{
    ANYWHERE(cuInit, (unsigned)),
    ANYWHERE(cuDriverGetVersion, (int* out), *out = 13000),
    ANYWHERE(cuDeviceGetCount, (int* out), *out = 1),
    ANYWHERE(cuDeviceGet, (int* out, int index), *out = index),
    ANYWHERE(cuDeviceGetName, (char* out, int, int), strcpy(out, "Emulated GPU")),
    ANYWHERE(cuDeviceGetAttribute, (int* out, int which, int), *out = which == 75 ? 8 : 9),
    ANYWHERE(cuDevicePrimaryCtxRetain, (void** out, int), *out = &used),
    ANYWHERE(cuCtxPushCurrent, (void*), ++contexts),
    IN_CONTEXT(cuCtxPopCurrent, (void** out), *out = &used, --contexts),
    IN_CONTEXT(cuCtxSynchronize, (), for (auto stream : streams) wait(stream)),
    IN_CONTEXT(cuMemGetInfo, (size_t* spare, size_t* all), *spare = total - used, *all = total),
    IN_CONTEXT(cuMemAlloc, (char** out, size_t size), return allocate(out, size, true)),
    IN_CONTEXT(cuMemHostAlloc, (char** out, size_t size, unsigned), return allocate(out, size, false)),
    IN_CONTEXT(cuMemFree, (char* address), return release(address)),
    IN_CONTEXT(cuMemFreeHost, (char* address), return release(address)),
    IN_CONTEXT(cuPointerGetAttribute, (int* out, int, char* at), if (!within(at, 1, true)) return INVALID; *out = 0),
    IN_CONTEXT(cuMemsetD8Async, (char* to, unsigned char value, size_t size, Stream* s), push(s, [=] { memset(to, value, size); })),
    IN_CONTEXT(cuMemcpyHtoDAsync, (char* to, char* from, size_t size, Stream* s), return copy(to, from, size, s, true)),
    IN_CONTEXT(cuMemcpyDtoHAsync, (char* to, char* from, size_t size, Stream* s), return copy(to, from, size, s, false)),
    IN_CONTEXT(cuStreamCreate, (Stream** out, unsigned), streams.insert(*out = new Stream)),
    IN_CONTEXT(cuStreamDestroy, (Stream* s), wait(s), streams.erase(s)),
    IN_CONTEXT(cuStreamSynchronize, (Stream* s), return wait(s)),
    IN_CONTEXT(cuStreamWaitEvent, (Stream* s, Event* event, unsigned), push(s, [e = *event] { e.stream->runTo(e.count); })),
    IN_CONTEXT(cuEventCreate, (Event** out, unsigned), *out = new Event),
    IN_CONTEXT(cuEventDestroy, (Event* event), delete event),
    IN_CONTEXT(cuEventRecord, (Event* event, Stream* s), *event = {find(s), find(s)->queued()}),
    IN_CONTEXT(cuEventSynchronize, (Event* event), event->stream->runTo(event->count)),
    IN_CONTEXT(cuStreamBeginCapture, (Stream* s, int), s->capture = new Graph),
    IN_CONTEXT(cuStreamEndCapture, (Stream* s, Graph** out), *out = std::exchange(s->capture, nullptr)),
    IN_CONTEXT(cuGraphInstantiateWithFlags, (Graph** out, Graph* graph, unsigned long long), *out = new Graph(*graph)),
    IN_CONTEXT(cuGraphDestroy, (Graph* graph), delete graph),
    IN_CONTEXT(cuGraphExecDestroy, (Graph* graph), delete graph),
    IN_CONTEXT(cuGraphLaunch, (Graph* graph, Stream* s), for (auto& work : *graph) push(s, work)),
    IN_CONTEXT(cuLaunchHostFunc, (Stream* s, void (*function)(void*), void* data), push(s, [=] { function(data); })),
    IN_CONTEXT(cuModuleLoadData, (void** out, const char* ptx), *out = &kernels; if (!strstr(ptx, ".entry")) return INVALID),
    IN_CONTEXT(cuModuleUnload, (void*)),
    IN_CONTEXT(cuModuleGetFunction, (Kernel** out, void*, const char* name), *out = &kernels.at(name)),
    IN_CONTEXT(cuLaunchKernel,
               (Kernel* kernel, unsigned columns, unsigned rows, unsigned, unsigned width, unsigned height,
                unsigned, unsigned, Stream* s, void** arguments, void**),
               push(s, [=, thread = (*kernel)(arguments)] {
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
