// Threads share one limiter, wait their turns, and each has its own last error.
#undef NDEBUG
#include <atomic>
#include <cassert>
#include <chrono>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <weirgate.h>

using Limiter = std::unique_ptr<weirgate_limiter, decltype(&weirgate_close)>;

static Limiter open(const char *limit) {
    weirgate_options options{};
    options.max_keys = 100;
    weirgate_limiter *limiter;
    assert(weirgate_open(limit, &options, &limiter) == WEIRGATE_OK);
    return {limiter, weirgate_close};
}

int main() {
    const Limiter shared = open("1000/year"), paced = open("50/s burst 1");
    const auto began = std::chrono::steady_clock::now();
    std::atomic<int> admitted{0};
    std::vector<std::thread> threads;
    for (int number = 0; number < 4; number++) {
        threads.emplace_back([&, number] {
            const std::string nonsense = "nonsense" + std::to_string(number);
            assert(weirgate_set_limit(shared.get(), nonsense.c_str()) == WEIRGATE_ERROR_LIMIT);
            assert(weirgate_wait(paced.get(), "k", 1, 1, WEIRGATE_NEVER, nullptr) == WEIRGATE_OK);
            for (int i = 0; i < 500; i++) admitted += weirgate_check(shared.get(), "k", 1, 1, nullptr) == WEIRGATE_OK;
            assert(std::string(weirgate_last_error()).find(nonsense) != std::string::npos);
        });
    }
    for (auto &thread : threads) thread.join();
    assert(admitted == 1000);
    assert(std::chrono::steady_clock::now() - began >= std::chrono::milliseconds(59));
    std::cout << "passed\n";
}
