// The barrier between a program's operations.
// OpenMP's own spins for a fixed time and then sleeps. A long spin takes the core that a late thread needs. With a short
// one, a virtual machine's core goes idle and wakes so slowly that the other threads fall asleep waiting for it, at
// barrier after barrier. So after a short spin a thread offers its core to others, and sleeps only once they take it.
#pragma once
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

#include "lanes.h"

class Barrier {
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::microseconds SPINNING{20};
    static constexpr std::chrono::microseconds YIELDING{5000};  // longer than a core takes to wake
    static constexpr std::chrono::microseconds TAKEN{50};       // a turn of the loop that takes this long has lost the core
    alignas(64) std::atomic<int> arrived{0}, sleepers{0};
    alignas(64) std::atomic<int> round{0};

    void sleep(int own_round) {
        sleepers++;
        while (round == own_round) syscall(SYS_futex, &round, FUTEX_WAIT_PRIVATE, own_round, nullptr);
        sleepers--;
    }

public:
    // Returns once this many threads have called it.
    void wait(int threads) {
        int own_round = round;
        if (++arrived == threads) {
            arrived = 0;
            round++;
            if (sleepers) syscall(SYS_futex, &round, FUTEX_WAKE_PRIVATE, INT_MAX);
            return;
        }
        for (auto began = Clock::now(), last = began; round == own_round;) {
            if (last - began < SPINNING) _mm_pause();
            else sched_yield();
            auto now = Clock::now();
            if (now - last > TAKEN || now - began > YIELDING) return sleep(own_round);
            last = now;
        }
    }
};
