// A libcuda.so.1 for tests. It reports each of the driver's rules that its caller breaks.
// It does not share the product's prototypes, so that a mistake in those shows.
#include <atomic>
#include <utility>

#include "kernel_source.h"
#include "machine.h"

namespace {

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

Machine& machine = *new Machine();
std::atomic<int> cards = setting("STAND_IN_CARDS", 1);
std::atomic<pid_t> initialised_by = 0;
const int version = setting("STAND_IN_VERSION", 13000);
thread_local std::vector<int> contexts;  // this thread's stack of cards

enum Needs { NOTHING = 0, CONTEXT = 1, OWN_THREAD = 2, WORKER = CONTEXT | OWN_THREAD };

bool on_native_thread() {
    char name[16];
    prctl(PR_GET_NAME, name);
    return strncmp(name, "at-", 3) == 0;
}

// What every call checks first. It holds the machine's lock.
struct Call {
    const char* name;
    Lock lock;
    int card = contexts.empty() ? -1 : contexts.back();
    int error = 0;

    Call(const char* name, int needs) : name(name) {
        if (initialised_by != getpid()) {
            error = 3;
            return;
        }
        lock = Lock(machine.mutex);
        machine.calls[name]++;
        auto fault = machine.faults.find(name);
        if (needs & CONTEXT && card < 0) error = broken("no current context", 201);
        else if (needs & OWN_THREAD && !on_native_thread()) error = broken("may block a Python thread");
        else if (fault != machine.faults.end() && fault->second.times) {
            fault->second.times--;
            error = fault->second.error;
        }
    }

    int broken(const char* rule, int code = 1) { return machine.broken(name, rule, code); }

    std::shared_ptr<Stream> stream(uintptr_t handle) {
        auto found = machine.stream(handle, card);
        if (!found) error = broken("no such stream", 400);
        else if (found->card != card) error = 400;
        return error ? nullptr : found;
    }

    Event* event(uintptr_t handle) {
        auto found = machine.events.find(handle);
        if (found == machine.events.end()) error = broken("no such event", 400);
        return error ? nullptr : &found->second;
    }

    // An event that is to be waited for. One from inside a capture is refused, and invalidates that.
    Event* recorded_event(uintptr_t handle) {
        Event* found = event(handle);
        if (found && !found->recorded) error = broken("an event that was never recorded counts as complete");
        else if (found && found->captured_in) {
            machine.spoiled_captures += found->captured_in->capturing;
            error = 907;
        }
        return error ? nullptr : found;
    }

    int enqueue(uintptr_t handle, Command& command) {
        if (handle <= PER_THREAD_STREAM) return broken("the default stream breaks the overlap of all others");
        auto found = stream(handle);
        if (found && found->blocking) return broken("the work would synchronise with the default stream");
        if (found) machine.enqueue(found, std::move(command));
        return error;
    }

    // A call on the whole context is refused during a capture, and invalidates it too.
    bool spoils_a_capture() {
        bool spoils = false;
        for (auto& [handle, stream] : machine.streams) spoils |= stream->card == card && stream->capturing;
        machine.spoiled_captures += spoils;
        return spoils;
    }
};

// Cleaning up works on a lost device too, so that tests can see what was left behind.
#define CLEANING(needs)          \
    Call call(__func__, needs);  \
    if (call.error) return call.error
#define ENTER(needs)  \
    CLEANING(needs);  \
    if (machine.sticky) return machine.sticky

int card_of(void* context) {
    ptrdiff_t card = (char*)context - machine.contexts;
    return card >= 0 && card < CARDS ? card : -1;
}

int copy(Call& call, Pointer target, int target_card, Pointer source, int source_card, size_t size,
         uintptr_t stream) {
    Command command;
    char* to = machine.reach(target, size, target_card, &command);
    char* from = machine.reach(source, size, source_card, &command);
    if ((!to && target_card < 0) || (!from && source_card < 0)) return call.broken("pageable host memory");
    if (!to || !from) return call.broken("not inside an allocation of this card");
    if (to < from + size && from < to + size) return call.broken("the ranges overlap");
    command.run = [=] { memcpy(to, from, size); };
    if (size >= machine.gated_size) command.gate = machine.size_gate;
    return call.enqueue(stream, command);
}

template <class Value>
int set(Call& call, Pointer target, size_t pitch, Value value, size_t columns, size_t rows,
        uintptr_t stream) {
    if (target % sizeof(Value) || pitch % sizeof(Value)) return call.broken("misaligned");
    if (!rows || !columns || pitch < columns * sizeof(Value)) return call.broken("bad extents");
    Command command;
    char* to = machine.reach(target, (rows - 1) * pitch + columns * sizeof(Value), call.card, &command);
    if (!to) return call.broken("not inside an allocation of this card");
    command.run = [=] {
        for (size_t row = 0; row < rows; row++) std::fill_n((Value*)(to + row * pitch), columns, value);
    };
    return call.enqueue(stream, command);
}

// The bytes behind one operand of a launch. Along an indexed axis, only the first position can be checked.
char* operand(Call& call, Command& command, const device_kernel::Launch& launch, Pointer start, size_t offset,
              const long* strides, int indexed, size_t size) {
    size_t last = offset, bits = start + offset;
    for (int axis = 0; axis < int(launch.ndim); axis++) {
        if (axis != indexed) last += (launch.lengths[axis] - 1) * strides[axis];
        bits |= strides[axis];
    }
    char* bytes = machine.reach(start, last + size, call.card, &command);
    if (!bytes) call.error = call.broken("not inside an allocation of this card");
    else if (bits % size) call.error = call.broken("misaligned");
    return bytes;
}

}  // namespace

extern "C" {

// The machine

int cuDriverGetVersion(int* result) {
    *result = version;
    return 0;
}

int cuInit(unsigned flags) {
    if (int error = setting("STAND_IN_INIT_ERROR", 0)) return error;
    if (cards == 0) return 100;
    pid_t first = 0;
    initialised_by.compare_exchange_strong(first, getpid());
    return flags ? 1 : initialised_by == getpid() ? 0 : 3;
}

int cuGetErrorName(int error, const char** name) {
    switch (error) {
        case 1: *name = "CUDA_ERROR_INVALID_VALUE"; return 0;
        case 2: *name = "CUDA_ERROR_OUT_OF_MEMORY"; return 0;
        case 400: *name = "CUDA_ERROR_INVALID_HANDLE"; return 0;
        case 700: *name = "CUDA_ERROR_ILLEGAL_ADDRESS"; return 0;
        case 803: *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0;
        default: *name = nullptr; return 1;
    }
}

int cuGetErrorString(int, const char** text) {
    *text = "from the stand-in";
    return 0;
}

int cuDeviceGetCount(int* count) {
    CLEANING(NOTHING);
    *count = cards;
    return 0;
}

int cuDeviceGet(int* card, int index) {
    CLEANING(NOTHING);
    *card = index;
    return index >= 0 && index < cards ? 0 : 101;
}

int cuDeviceGetName(char* name, int room, int) {
    snprintf(name, room, "CUDA stand-in");
    return 0;
}

int cuDeviceTotalMem(size_t* size, int) {
    *size = CAPACITY;
    return 0;
}

// Contexts

int cuDevicePrimaryCtxRetain(void** context, int card) {
    ENTER(NOTHING);
    *context = machine.contexts + card;
    return 0;
}

int cuCtxSetCurrent(void* context) {
    CLEANING(NOTHING);
    if (!on_native_thread()) return call.broken("replaces the context of a user's thread");
    if (card_of(context) < 0) return call.broken("no such context", 201);
    if (!contexts.empty()) contexts.pop_back();
    contexts.push_back(card_of(context));
    return 0;
}

int cuCtxPushCurrent(void* context) {
    CLEANING(NOTHING);
    if (card_of(context) < 0) return call.broken("no such context", 201);
    contexts.push_back(card_of(context));
    return 0;
}

int cuCtxPopCurrent(void** context) {
    CLEANING(CONTEXT);
    *context = machine.contexts + call.card;
    contexts.pop_back();
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
    thread_local int own = 0;
    std::swap(own, *mode);
    return 0;
}

int cuCtxSynchronize() {
    CLEANING(WORKER);
    return call.spoils_a_capture() ? 900 : machine.wait(call.lock, machine.everything(call.card));
}

// Memory

int cuMemAlloc(Pointer* address, size_t size) {
    ENTER(WORKER);
    return size ? machine.allocate(call.card, size, address) : call.broken("no bytes");
}

int cuMemHostAlloc(void** address, size_t size, unsigned) {
    ENTER(WORKER);
    return size ? machine.allocate(-1, size, (Pointer*)address) : call.broken("no bytes");
}

int cuMemFree(Pointer address) {
    CLEANING(WORKER);
    return machine.free(__func__, address, false);
}

int cuMemFreeHost(void* address) {
    CLEANING(WORKER);
    return machine.free(__func__, Pointer(address), true);
}

// Work. A lost device takes it and drops it, as a fault shows only at a later call.

int cuMemcpyHtoDAsync(Pointer target, const void* source, size_t size, uintptr_t stream) {
    CLEANING(WORKER);
    return copy(call, target, call.card, Pointer(source), -1, size, stream);
}

int cuMemcpyDtoHAsync(void* target, Pointer source, size_t size, uintptr_t stream) {
    CLEANING(WORKER);
    return copy(call, Pointer(target), -1, source, call.card, size, stream);
}

int cuMemcpyDtoDAsync(Pointer target, Pointer source, size_t size, uintptr_t stream) {
    CLEANING(WORKER);
    return copy(call, target, call.card, source, call.card, size, stream);
}

int cuMemsetD8Async(Pointer target, uint8_t value, size_t count, uintptr_t stream) {
    CLEANING(WORKER);
    return set(call, target, count, value, count, 1, stream);
}

int cuMemsetD16Async(Pointer target, uint16_t value, size_t count, uintptr_t stream) {
    CLEANING(WORKER);
    return set(call, target, 2 * count, value, count, 1, stream);
}

int cuMemsetD32Async(Pointer target, uint32_t value, size_t count, uintptr_t stream) {
    CLEANING(WORKER);
    return set(call, target, 4 * count, value, count, 1, stream);
}

int cuMemsetD2D8Async(Pointer target, size_t pitch, uint8_t value, size_t columns, size_t rows,
                      uintptr_t stream) {
    CLEANING(WORKER);
    return set(call, target, pitch, value, columns, rows, stream);
}

int cuMemsetD2D32Async(Pointer target, size_t pitch, uint32_t value, size_t columns, size_t rows,
                       uintptr_t stream) {
    CLEANING(WORKER);
    return set(call, target, pitch, value, columns, rows, stream);
}

// A module is its context. Its one kernel is the product's own source, compiled for the host.

int cuModuleLoadData(void** module, const char* text) {
    ENTER(WORKER);
    *module = machine.contexts + call.card;
    return strstr(text, ".visible .entry transform(") ? 0 : call.broken("not the kernel's PTX", 218);
}

int cuModuleGetFunction(void** kernel, void* module, const char* name) {
    ENTER(WORKER);
    *kernel = module;
    return strcmp(name, "transform") ? call.broken("no such kernel", 500) : 0;
}

int cuLaunchKernel(void* kernel, unsigned blocks, unsigned rows, unsigned layers, unsigned threads, unsigned y,
                   unsigned z, unsigned, uintptr_t stream, void** arguments, void**) {
    CLEANING(WORKER);
    using namespace device_kernel;
    if (card_of(kernel) != call.card) return call.broken("a kernel of another context", 400);
    if (!blocks || threads > SPREAD || rows * layers * y * z != 1) return call.broken("bad extents");
    auto pointer = [&](int index) { return *(Pointer*)arguments[index]; };
    Launch launch = *(Launch*)arguments[3];
    Command command;
    char* to = operand(call, command, launch, pointer(0), launch.target_offset, launch.target_strides,
                       launch.target_indexed, launch.target_size);
    char* from = operand(call, command, launch, pointer(1), launch.source_offset, launch.source_strides,
                         launch.source_indexed, launch.source_size);
    char* table = machine.reach(pointer(2), 1, call.card, &command);
    if (call.error || !table) return call.error ? call.error : call.broken("the table is not on this card");
    command.run = [=, miscomputes = machine.miscomputes] {
        for (unsigned thread = 0; thread < blocks * threads; thread++)
            transform<ITEMS, SPREAD>(to, from, table, launch, thread);
        to[launch.target_offset] ^= miscomputes;
    };
    return call.enqueue(stream, command);
}

// Streams and events

int cuStreamCreate(uintptr_t* stream, unsigned flags) {
    ENTER(WORKER);
    *stream = machine.new_stream(call.card, flags != 1);
    return 0;
}

int cuStreamDestroy(uintptr_t stream) {
    CLEANING(NOTHING);
    return machine.streams.erase(stream) ? 0 : call.broken("no such stream", 400);
}

int cuStreamSynchronize(uintptr_t handle) {
    CLEANING(WORKER);
    auto stream = call.stream(handle);
    return stream ? machine.wait(call.lock, {{stream, stream->queued}}) : call.error;
}

int cuStreamIsCapturing(uintptr_t handle, int* status) {
    ENTER(CONTEXT);
    auto stream = call.stream(handle);
    if (!stream) return call.error;
    *status = stream->capturing;
    return machine.is_tied_to_a_capture(stream) ? 906 : 0;
}

int cuStreamWaitEvent(uintptr_t stream_handle, uintptr_t handle, unsigned) {
    ENTER(CONTEXT);
    auto stream = call.stream(stream_handle);
    Event* event = call.recorded_event(handle);
    if (call.error) return call.error;
    if (stream->capturing) return call.broken("a graph cannot wait for work outside it");
    machine.enqueue(stream, Command{nullptr, {}, 0, event->points});
    return 0;
}

int cuEventCreate(uintptr_t* event, unsigned flags) {
    ENTER(CONTEXT);
    *event = machine.last_handle += 16;
    machine.events[*event] = Event{call.card, flags};
    return 0;
}

int cuEventDestroy(uintptr_t event) {
    CLEANING(NOTHING);
    return machine.events.erase(event) ? 0 : call.broken("no such event", 400);
}

int cuEventRecord(uintptr_t handle, uintptr_t stream_handle) {
    ENTER(CONTEXT);
    auto stream = call.stream(stream_handle);
    Event* event = call.event(handle);
    if (call.error) return call.error;
    if (event->card != stream->card) return call.broken("an event of another context", 400);
    auto racing = std::exchange(machine.about_to_capture, nullptr);
    if (racing) racing->capturing = true;
    if (machine.is_tied_to_a_capture(stream)) {
        machine.spoiled_captures++;
        return 906;
    }
    event->recorded = true;
    event->points = machine.so_far(stream);
    event->captured_in = stream->capturing ? stream : nullptr;
    if (racing && machine.captures_briefly) racing->capturing = false;
    return 0;
}

int cuEventQuery(uintptr_t handle) {
    ENTER(OWN_THREAD);
    Event* event = call.recorded_event(handle);
    if (!event) return call.error;
    return Machine::passed(event->points) ? 0 : 600;
}

int cuEventSynchronize(uintptr_t handle) {
    CLEANING(OWN_THREAD);
    Event* event = call.recorded_event(handle);
    if (!event) return call.error;
    if (!(event->flags & 1)) return call.broken("spins on an event without BLOCKING_SYNC");
    return machine.wait(call.lock, event->points);
}

int cuGetProcAddress_v2(const char* name, void** function, int wanted, uint64_t, int* status) {
#define F(name) {#name, (void*)name}
    static const std::map<std::string, void*> functions = {
        F(cuInit), F(cuGetErrorName), F(cuGetErrorString), F(cuDeviceGetCount), F(cuDeviceGet),
        F(cuDeviceGetName), F(cuDeviceTotalMem), F(cuDevicePrimaryCtxRetain), F(cuCtxSetCurrent),
        F(cuCtxPushCurrent), F(cuCtxPopCurrent), F(cuThreadExchangeStreamCaptureMode), F(cuCtxSynchronize),
        F(cuMemAlloc), F(cuMemHostAlloc), F(cuMemFree), F(cuMemFreeHost),
        F(cuMemcpyHtoDAsync), F(cuMemcpyDtoHAsync), F(cuMemcpyDtoDAsync), F(cuMemsetD8Async),
        F(cuMemsetD16Async), F(cuMemsetD32Async), F(cuMemsetD2D8Async), F(cuMemsetD2D32Async),
        F(cuStreamCreate), F(cuStreamDestroy), F(cuStreamSynchronize), F(cuStreamIsCapturing),
        F(cuEventCreate), F(cuEventDestroy), F(cuEventRecord), F(cuEventQuery), F(cuEventSynchronize),
        F(cuStreamWaitEvent), F(cuModuleLoadData), F(cuModuleGetFunction), F(cuLaunchKernel),
    };
    if (wanted > version) return 1;
    if (wanted != 12000) {
        Lock lock(machine.mutex);
        return machine.broken(name, "another version may take other arguments");
    }
    auto found = functions.find(name);
    const char* withheld = getenv("STAND_IN_LACKS");
    bool lacking = found == functions.end() || (withheld && found->first == withheld);
    *function = lacking ? nullptr : found->second;
    *status = lacking;
    return 0;
}

#include "controls.h"

}  // extern "C"
