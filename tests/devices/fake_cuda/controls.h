// For tests: the state of the machine, faults, and what another library would do on it.
// driver.cpp includes this among its C functions.

#define CONTROL Lock lock(machine.mutex); machine.work.notify_one()

void stand_in_reset(int count) {
    CONTROL;
    machine.supervised = true;
    machine.paused = false;
    machine.closed_gates.clear();
    machine.progress.wait(lock, [] { return machine.busy.empty(); });
    machine.sticky = 0;
    machine.spoiled_captures = 0;
    machine.about_to_capture = nullptr;
    machine.room = machine.pinned_room = CAPACITY;
    machine.faults.clear();
    machine.calls.clear();
    for (auto& [handle, stream] : machine.streams) stream->capturing = false;
    cards = count;
}

void stand_in_broken_rules(char* text, size_t room) {
    CONTROL;
    snprintf(text, room, "%s", machine.broken_rules.c_str());
    machine.broken_rules.clear();
}

size_t stand_in_resources() {
    CONTROL;
    return machine.allocations.size() + machine.streams.size() + machine.events.size();
}

size_t stand_in_busy_streams() { CONTROL; return machine.busy.size(); }
size_t stand_in_calls(const char* name) { CONTROL; return machine.calls[name]; }
size_t stand_in_spoiled_captures() { CONTROL; return machine.spoiled_captures; }
size_t stand_in_context_depth() { return contexts.size(); }

void stand_in_lose(int error) { CONTROL; machine.sticky = error; }
void stand_in_fail(const char* name, int error, int times) { CONTROL; machine.faults[name] = {error, times}; }
void stand_in_limit(size_t room, size_t pinned) { CONTROL; machine.room = room, machine.pinned_room = pinned; }
void stand_in_miscompute() { CONTROL; machine.miscomputes = true; }
void stand_in_pause(int paused) { CONTROL; machine.paused = paused; }

size_t stand_in_new_stream(int card) { CONTROL; return machine.new_stream(card); }
size_t stand_in_new_blocking_stream(int card) { CONTROL; return machine.new_stream(card, true); }
void stand_in_drop_stream(uintptr_t stream) { CONTROL; machine.streams.erase(stream); }
void stand_in_capture(uintptr_t stream, int on) { CONTROL; machine.streams.at(stream)->capturing = on; }
void stand_in_open_gate(int gate) { CONTROL; machine.closed_gates.erase(gate); }

// Another thread begins a capture at the worst moment: after any check, and before the next event's record.
void stand_in_capture_at_next_record(uintptr_t stream, int briefly) {
    CONTROL;
    machine.about_to_capture = machine.streams.at(stream);
    machine.captures_briefly = briefly;
}

size_t stand_in_gate_copies(size_t least_size) {
    CONTROL;
    machine.gated_size = least_size;
    machine.closed_gates.insert(machine.size_gate = ++machine.last_gate);
    return machine.size_gate;
}

size_t stand_in_gate(uintptr_t stream) {
    CONTROL;
    machine.closed_gates.insert(++machine.last_gate);
    machine.enqueue(machine.stream(stream, 0), Command{nullptr, {}, machine.last_gate});
    return machine.last_gate;
}

size_t stand_in_allocate(size_t size) {
    CONTROL;
    Pointer address = 0;
    machine.allocate(0, size, &address);
    return address;
}

void stand_in_free(Pointer address) { CONTROL; machine.free(__func__, address, false); }

// A kernel on card 0: target[i] = source[i] + addend, on bytes. A null source reads as zeros.
void stand_in_launch(uintptr_t stream, Pointer target, Pointer source, size_t size, int addend) {
    CONTROL;
    Command command;
    char* to = machine.reach(target, size, 0, &command);
    char* from = machine.reach(source, size, 0, &command);
    if (!to || (source && !from)) {
        machine.broken(__func__, "not inside an allocation of this card");
        return;
    }
    command.run = [=] {
        for (size_t index = 0; index < size; index++) to[index] = (from ? from[index] : 0) + addend;
    };
    machine.enqueue(machine.stream(stream, 0), std::move(command));
}
