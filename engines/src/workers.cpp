#include "workers.hpp"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <utility>

namespace pidnet {
namespace {

int usable_cores() {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? std::thread::hardware_concurrency()
                                                              : CPU_COUNT(&allowed);
  if (long quota, period; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)
    cores = std::min(cores, (quota + period - 1) / period);  // a container's share
  return int(std::max(cores, 1L));
}

}  // namespace

Workers::Workers(int count) {
  try {
    for (int left = count ? count : usable_cores(); left > 1; --left)
      threads_.emplace_back([this] {
        std::unique_lock lock(mutex_);
        while (!stopping_) {
          wake_.wait(lock, [this] { return stopping_ || taken_ < parts_; });
          take_parts(lock);
        }
      });
  } catch (...) {
    stop();
    throw;
  }
}

void Workers::run(std::size_t most, const Job& job) {
  const int parts = int(std::clamp<std::size_t>(most, 1, count()));
  if (parts == 1) return job(0, 1);
  std::unique_lock lock(mutex_);
  job_ = &job, parts_ = parts, taken_ = done_ = 0;
  wake_.notify_all();
  take_parts(lock);
  finished_.wait(lock, [this] { return done_ == parts_; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Workers::take_parts(std::unique_lock<std::mutex>& lock) {
  while (taken_ < parts_) {
    const int part = taken_++;
    std::exception_ptr failure;
    lock.unlock();
    try {
      (*job_)(part, parts_);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (failure) failure_ = failure;
    if (++done_ == parts_) finished_.notify_one();
  }
}

void Workers::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& thread : threads_) thread.join();
}

}  // namespace pidnet
