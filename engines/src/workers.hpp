// Threads that run the parts of one job side by side.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace pidnet {

class Workers {
 public:
  using Job = std::function<void(int part, int parts)>;

  // With 0, one thread for each core that the process may use, the caller's included.
  explicit Workers(int count);
  ~Workers() { stop(); }

  int count() const { return int(threads_.size()) + 1; }

  // Calls `job` once for each part, of which there are at least one and at most `most`.
  void run(std::size_t most, const Job& job);

 private:
  void take_parts(std::unique_lock<std::mutex>& lock);
  void stop();

  std::mutex mutex_;
  std::condition_variable wake_, finished_;
  const Job* job_ = nullptr;
  int parts_ = 0, taken_ = 0, done_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace pidnet
