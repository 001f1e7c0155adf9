#include "common/parallel.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace torchrl {
namespace {

std::atomic<int> thread_limit{1};

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Tasks are claimed one at a time, so a worker that the system has paused delays nobody until it holds one.
class Pool {
 public:
  // False when another thread, or an enclosing task, is using the pool.
  bool try_run(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    start_workers(threads - 1);
    task_ = task;
    context_ = context;
    count_ = count;
    helpers_.store(threads - 1);
    unfinished_.store(count);
    unclaimed_.store(count);
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    work();
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins)
      spins < 20000 ? relax() : std::this_thread::yield();
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void start_workers(int count) {
    try {
      for (; workers_ < count; ++workers_) std::thread([this, rank = workers_] { serve(rank); }).detach();
    } catch (const std::system_error&) {
      // The caller works too, so the tasks finish with the threads that exist.
    }
  }

  void work() {
    for (int64_t left = unclaimed_.load(); left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(context_, count_ - left);
      unfinished_.fetch_sub(1, std::memory_order_release);
      left = unclaimed_.load();
    }
  }

  [[noreturn]] void serve(int rank) {
    using Clock = std::chrono::steady_clock;
    auto wanted = [&] { return unclaimed_.load() > 0 && rank < helpers_.load(); };
    for (;;) {
      // Spin across the short gaps between the kernels of one update; sleep through longer ones.
      const auto deadline = Clock::now() + std::chrono::microseconds(300);
      for (int spins = 1; !wanted(); ++spins) {
        relax();
        if (spins % 256 != 0 || Clock::now() < deadline) continue;
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, wanted);
        --sleepers_;
        break;
      }
      if (rank < helpers_.load()) work();
    }
  }

  std::atomic<bool> busy_{false};
  std::atomic<int> helpers_{0}, sleepers_{0};
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  void (*task_)(const void*, int64_t) = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  int workers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Torch's OpenMP threads spin after each of its ops, so a second pool would fight them for the cores. Where that runtime
// is loaded, its threads run our tasks too. They do not survive a fork.
using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

OpenMpParallel open_mp = (pthread_atfork(nullptr, nullptr, [] { open_mp = nullptr; }),
                          reinterpret_cast<OpenMpParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel")));

void run_on_open_mp(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(context, index);
  };
  open_mp([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads, 0);
}

// Never destroyed: its threads live until the process ends. A forked child has none of them, so it starts afresh.
Pool*& pool() {
  static Pool* instance = (pthread_atfork(nullptr, nullptr, [] { pool() = new Pool; }), new Pool);
  return instance;
}

}  // namespace

void set_num_threads(int count) { thread_limit.store(std::max(count, 1), std::memory_order_relaxed); }

int num_threads() { return thread_limit.load(std::memory_order_relaxed); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  const int threads = static_cast<int>(std::min<int64_t>(num_threads(), count));
  // Always the same number, since OpenMP ends and restarts threads when it changes.
  if (threads > 1 && open_mp) return run_on_open_mp(count, num_threads(), task, context);
  if (threads > 1 && pool()->try_run(count, threads, task, context)) return;
  for (int64_t index = 0; index < count; ++index) task(context, index);
}

}  // namespace torchrl
