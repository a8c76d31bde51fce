// The imaginary machine behind the stand-in: cards, their memory, and streams that run later and out of step.
#pragma once
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

using Pointer = unsigned long long;
using Lock = std::unique_lock<std::mutex>;

constexpr int CARDS = 2;
constexpr size_t CAPACITY = size_t(8) << 30;
constexpr uintptr_t LEGACY_STREAM = 1, PER_THREAD_STREAM = 2;

struct Allocation {
    char* bytes;  // for device memory these lie elsewhere, and the address that the caller has is unreadable
    size_t size;
    int card;  // -1: pinned host memory
    int commands = 0;  // queued work that touches it
};

struct Stream;

struct Point {
    std::shared_ptr<Stream> stream;
    uint64_t count;
};

struct Command {
    std::function<void()> run;
    std::vector<std::shared_ptr<Allocation>> touched;
    int gate = 0;  // it stalls its stream until this is opened
    std::vector<Point> after;  // and until these have passed
};

struct Stream {
    int card;
    bool blocking = false;  // it and the default stream wait for each other
    bool capturing = false;
    std::deque<Command> commands;
    uint64_t queued = 0, done = 0;
};

struct Event {
    int card;
    unsigned flags;
    bool recorded = false;
    std::vector<Point> points;
    std::shared_ptr<Stream> captured_in;  // it was last recorded inside this stream's capture
};

struct Fault {
    int error, times;  // negative times: always
};

struct Machine {
    std::mutex mutex;
    std::condition_variable work, progress;
    char contexts[CARDS];  // only their addresses matter
    std::map<Pointer, std::shared_ptr<Allocation>> allocations;
    std::map<uintptr_t, std::shared_ptr<Stream>> streams;
    std::shared_ptr<Stream> default_streams[CARDS];
    std::vector<std::shared_ptr<Stream>> busy;  // a destroyed stream still runs what it has
    std::map<uintptr_t, Event> events;
    std::set<int> closed_gates;
    uintptr_t last_handle = 0x1000;  // never reused, so that a stale one is caught
    int last_gate = 0;
    bool running = false;

    int sticky = 0;
    bool paused = false;
    bool miscomputes = false;
    size_t spoiled_captures = 0;
    std::shared_ptr<Stream> about_to_capture;  // it begins just before the next cuEventRecord
    bool captures_briefly = false;  // and ends just after it
    size_t gated_size = 0;  // copies of this size or more wait at `size_gate`
    int size_gate = 0;
    size_t room = CAPACITY, pinned_room = CAPACITY;
    std::map<std::string, Fault> faults;
    std::map<std::string, long> calls;
    bool supervised = false;
    std::string broken_rules;

    Machine() {
        for (int card = 0; card < CARDS; card++) {
            default_streams[card] = std::make_shared<Stream>(Stream{card});
        }
    }

    // Returns the error that the real driver gives at best.
    int broken(const std::string& call, const std::string& rule, int error = 1) {
        broken_rules += call + ": " + rule + "\n";
        if (!supervised) {  // a child process, where no test will ask
            fprintf(stderr, "CUDA stand-in: %s", broken_rules.c_str());
            _exit(70);
        }
        return error;
    }

    int allocate(int card, size_t size, Pointer* address) {
        size_t used = 0;
        for (auto& [start, other] : allocations) used += other->card == card ? other->size : 0;
        if (used + size > (card < 0 ? pinned_room : room)) return 2;
        auto map = [&](int access) {
            return (char*)mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        };
        char* bytes = map(PROT_READ | PROT_WRITE);
        if (bytes == MAP_FAILED) return 2;
        memset(bytes, 0xCD, std::min(size, size_t(64) << 10));  // new memory is not cleared
        *address = Pointer(card < 0 ? bytes : map(PROT_NONE));
        allocations[*address] = std::make_shared<Allocation>(Allocation{bytes, size, card});
        return 0;
    }

    int free(const char* call, Pointer address, bool pinned) {
        auto found = allocations.find(address);
        if (found == allocations.end() || (found->second->card < 0) != pinned) {
            return broken(call, "not an allocation of that kind");
        }
        if (found->second->commands) return broken(call, "freed under queued work");
        munmap(found->second->bytes, found->second->size);
        if (!pinned) munmap((void*)address, found->second->size);
        allocations.erase(found);
        return 0;
    }

    // The bytes behind a range that lies in one allocation on `card`, or null.
    char* reach(Pointer address, size_t size, int card, Command* command = nullptr) {
        auto found = allocations.upper_bound(address);
        if (found == allocations.begin()) return nullptr;
        auto& [start, allocation] = *--found;
        if (allocation->card != card || address + size > start + allocation->size) return nullptr;
        if (command) command->touched.push_back(allocation);
        return allocation->bytes + (address - start);
    }

    std::shared_ptr<Stream> stream(uintptr_t handle, int card) {
        if (handle <= PER_THREAD_STREAM) return default_streams[card];
        auto found = streams.find(handle);
        return found == streams.end() ? nullptr : found->second;
    }

    uintptr_t new_stream(int card, bool blocking = false) {
        streams[last_handle += 16] = std::make_shared<Stream>(Stream{card, blocking});
        return last_handle;
    }

    void enqueue(const std::shared_ptr<Stream>& stream, Command command) {
        for (auto& allocation : command.touched) allocation->commands++;
        if (stream->commands.empty()) busy.push_back(stream);
        stream->commands.push_back(std::move(command));
        stream->queued++;
        if (!running) std::thread([this] { run(); }).detach();
        running = true;
        work.notify_one();
    }

    std::vector<Point> everything(int card) {
        std::vector<Point> points;
        for (auto& stream : busy) {
            if (stream->card == card) points.push_back({stream, stream->queued});
        }
        return points;
    }

    // What an event on the stream waits for.
    std::vector<Point> so_far(const std::shared_ptr<Stream>& stream) {
        auto& legacy = default_streams[stream->card];
        std::vector<Point> points = {{stream, stream->queued}};
        if (stream->blocking) points.push_back({legacy, legacy->queued});
        for (auto& other : busy) {
            if (stream == legacy && other->blocking && other->card == stream->card) {
                points.push_back({other, other->queued});
            }
        }
        return points;
    }

    // The default stream cannot be used while a blocking one captures.
    bool is_tied_to_a_capture(const std::shared_ptr<Stream>& stream) {
        for (auto& [handle, other] : streams) {
            if (other->blocking && other->capturing && stream == default_streams[other->card]) return true;
        }
        return false;
    }

    static bool passed(const std::vector<Point>& points) {
        for (auto& point : points) {
            if (point.stream->done < point.count) return false;
        }
        return true;
    }

    int wait(Lock& lock, std::vector<Point> points) {
        progress.wait(lock, [&] { return passed(points); });
        return sticky;
    }

    // Runs the next command of a stream picked at random, often after a pause. A lost device runs nothing.
    void run() {
        prctl(PR_SET_NAME, "stand-in");
        std::minstd_rand random(1);
        Lock lock(mutex);
        for (bool idle = true;;) {
            if (idle && random() % 2) {
                lock.unlock();
                usleep(random() % 200);
                lock.lock();
            }
            std::vector<size_t> ready;
            for (size_t index = 0; index < busy.size(); index++) {
                Command& next = busy[index]->commands.front();
                if (sticky || (!paused && !closed_gates.count(next.gate) && passed(next.after))) {
                    ready.push_back(index);
                }
            }
            if ((idle = ready.empty())) {
                work.wait(lock);
                continue;
            }
            size_t index = ready[random() % ready.size()];
            auto stream = busy[index];
            Command& command = stream->commands.front();
            if (command.run && !sticky) {
                lock.unlock();
                command.run();
                lock.lock();
            }
            for (auto& allocation : command.touched) allocation->commands--;
            stream->commands.pop_front();
            stream->done++;
            if (stream->commands.empty()) busy.erase(busy.begin() + index);
            progress.notify_all();
        }
    }
};
