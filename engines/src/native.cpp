// The `native` backend: runs the machine code and the tables of a CPU engine.
// pidnet_deploy/compiler/cpu/engine_file.py describes its format.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>

#include "files.hpp"
#include "host.hpp"

namespace pidnet {
namespace {

using Word = std::int64_t;
using Json = nlohmann::json;

constexpr int format_version = 1;
constexpr std::size_t magic_bytes = 8, hash_bytes = 64;
const std::string rebuild = "; build it here with pidnet-build-engine --cpu, or elsewhere with --cpu-target";

template <typename T>
Word word(T* address) { return reinterpret_cast<Word>(address); }

// Zeroed memory, in huge pages where the system grants them.
class MappedMemory {
 public:
  explicit MappedMemory(std::size_t size) : size_(std::max<std::size_t>(size, 1)) {
    data_ = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
    madvise(data_, size_, MADV_HUGEPAGE);
  }
  MappedMemory(const MappedMemory&) = delete;
  ~MappedMemory() { munmap(data_, size_); }
  char* at(std::size_t offset) const { return static_cast<char*>(data_) + offset; }

 private:
  std::size_t size_;
  void* data_;
};

// A shared object that is loaded from memory, or from a temporary file where there is no /proc.
class SharedObject {
 public:
  explicit SharedObject(std::string_view bytes) {
    const bool in_memory = access("/proc/self/fd", X_OK) == 0;
    const char* folder = std::getenv("TMPDIR");
    std::string name = std::string(folder ? folder : "/tmp") + "/pidnet-XXXXXX";
    file_ = in_memory ? memfd_create("pidnet", MFD_CLOEXEC) : mkostemp(name.data(), O_CLOEXEC);
    // The file stays open, because the loader knows a library by this name.
    if (in_memory) name = "/proc/self/fd/" + std::to_string(file_);
    const bool written = file_ >= 0 && write(file_, bytes.data(), bytes.size()) == ssize_t(bytes.size());
    if (written) handle_ = dlopen(name.c_str(), RTLD_NOW);
    const std::string reason = handle_ ? "" : written ? dlerror() : name + ": " + std::strerror(errno);
    if (!in_memory && file_ >= 0) unlink(name.c_str());
    if (handle_) return;
    close(file_);
    throw Error("cannot load the engine's code (" + reason + "); " +
                (in_memory ? "open the ONNX file instead" : "mount /proc, or set TMPDIR to a writable folder"));
  }
  SharedObject(const SharedObject&) = delete;
  ~SharedObject() { dlclose(handle_), close(file_); }
  void* function(const std::string& name) const { return dlsym(handle_, name.c_str()); }

 private:
  int file_;
  void* handle_ = nullptr;
};

// Says whether the processor has an instruction set, by its name in /proc/cpuinfo.
bool processor_has([[maybe_unused]] const std::string& flag) {
#ifdef __x86_64__
  // Older compilers have no name for F16C or AVX-VNNI, so those are read from CPUID.
  unsigned basic[4] = {}, extended[4] = {};
  __get_cpuid(1, basic, basic + 1, basic + 2, basic + 3);
  __get_cpuid_count(7, 1, extended, extended + 1, extended + 2, extended + 3);
  __builtin_cpu_init();
#define SUPPORTED(name) {name, __builtin_cpu_supports(name)}
  std::map<std::string, bool> flags{
      SUPPORTED("avx2"), SUPPORTED("fma"), SUPPORTED("bmi2"), SUPPORTED("avx512f"), SUPPORTED("avx512bw"),
      SUPPORTED("avx512dq"), SUPPORTED("avx512vl"), {"avx512_vnni", __builtin_cpu_supports("avx512vnni")},
      {"f16c", basic[2] >> 29 & 1}, {"avx_vnni", extended[0] >> 4 & 1}};
  return flags[flag];
#else
  return false;
#endif
}

void check_processor(const Json& needs, const std::string& path) {
  for (const std::string flag : needs)
    if (!processor_has(flag))
      throw Error(path + " was built for a processor with " + flag + ", which this one lacks" + rebuild);
}

class NativePipeline : public HostPipeline {
 public:
  NativePipeline(const Json& header, std::string_view body, const std::string& path, int threads)
      : HostPipeline(threads), code_(body.substr(0, header.at("code"))), memory_(header.at("memory")) {
    backend = "native";
    card = parse_card(header.at("card").dump(), path);
    precision = card.precision == "int8" ? "int8" : "fp32";
    const auto constants = body.substr(header.at("code"));
    std::memcpy(memory_.at(0), constants.data(), constants.size());
    for (const auto& [offset, size, value] : header.at("fills").get<std::vector<std::array<Word, 3>>>())
      std::memset(memory_.at(offset), int(value), size);
    const auto [offset, row, pixel] = header.at("logits").get<std::array<std::size_t, 3>>();
    output_ = {reinterpret_cast<float*>(memory_.at(offset)), card.outputs,
               card.logits_size(card.size.value()), row / sizeof(float), pixel / sizeof(float), 1};
    scheduler_ = reinterpret_cast<Scheduler>(code_.function(header.at("scheduler")));
    for (const Json& step : header.at("steps")) add(step);
    counter_bytes_ = tables_.size() * (workers.count() + 1) * header.at("counter").get<std::size_t>();
    counters_.emplace(counter_bytes_);
    scratch_.emplace(scratch_bytes_ * workers.count());
  }

 private:
  using Scheduler = void (*)(Word* steps, Word count, char* counters, Word thread, Word threads,
                             char* scratch);

  void add(const Json& step) {
    const Json& divisions = step.at("tasks");  // for one thread, for two, and so on
    auto& table = tables_.emplace_back(
        divisions.at(std::min<std::size_t>(workers.count(), divisions.size()) - 1).get<std::vector<Word>>());
    const Word spans = table[0], groups = table[2], scratch = table[3];
    table.reserve(table.size() + 4 * step.at("operands").size());
    for (const Json& operand : step.at("operands")) {
      table.push_back(operand[0].is_null() ? 0 : word(memory_.at(operand[0])));
      if (operand[0].is_null()) image_words_.push_back(&table.back());
      table.insert(table.end(), {operand[1].get<Word>(), operand[2].get<Word>(), operand[3].get<Word>()});
    }
    steps_.insert(steps_.end(), {word(code_.function(step.at("function"))), word(table.data()), spans * groups});
    scratch_bytes_ = std::max<std::size_t>(scratch_bytes_, (scratch / 4096 + 1) * 4096);
  }

  Logits run(const std::uint8_t* image, Size) override {
    for (Word* address : image_words_) *address = word(image);
    std::memset(counters_->at(0), 0, counter_bytes_);
    workers.run(workers.count(), [this](int thread, int threads) {
      scheduler_(steps_.data(), Word(tables_.size()), counters_->at(0), thread, threads,
                 scratch_->at(thread * scratch_bytes_));
    });
    return output_;
  }

  SharedObject code_;
  MappedMemory memory_;
  std::optional<MappedMemory> counters_, scratch_;
  std::size_t counter_bytes_ = 0, scratch_bytes_ = 0;
  std::vector<std::vector<Word>> tables_;
  std::vector<Word> steps_;
  std::vector<Word*> image_words_;
  Scheduler scheduler_;
  Logits output_;
};

}  // namespace

std::unique_ptr<Pipeline> open_native(std::string data, const std::string& path, const Options& options) {
  const auto rest = std::string_view(data).substr(std::min(magic_bytes + hash_bytes, data.size()));
  if (data.substr(magic_bytes, hash_bytes) != sha256(rest))
    throw Error(path + " is cut off or damaged; copy it again, or run pidnet-build-engine --cpu");
  try {
    const std::size_t end = rest.find('\n');
    const Json header = Json::parse(rest.substr(0, end));
    if (header.at("format_version") != format_version)
      throw Error(path + " is from another release of pidnet-deploy" + rebuild);
    check_processor(header.at("needs"), path);
    return std::make_unique<NativePipeline>(header, rest.substr(end + 1), path, options.threads);
  } catch (const Json::exception& error) {
    throw Error(path + " is damaged (" + error.what() + ")" + rebuild);
  }
}

}  // namespace pidnet
