// Reading a mapping past the end of a file that has shrunk raises SIGBUS. This turns that into a result.
#pragma once
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

namespace bus_guard {

static thread_local sigjmp_buf* volatile escape = nullptr;
static thread_local const char* volatile last_fault = nullptr;
static struct sigaction displaced;

// A mapping that this thread lets another library read. We cannot jump out of that library's code, so when
// a page is gone, the rest of the mapping becomes zeros and the read goes on.
struct Loan {
    char* start;
    size_t nbytes;
    size_t page_size;
    volatile sig_atomic_t lost_pages;
};
static thread_local Loan* volatile loan = nullptr;

static bool replace_with_zeros(char* address) {
    if (!loan || address < loan->start || address >= loan->start + loan->nbytes) return false;
    size_t kept = (address - loan->start) / loan->page_size * loan->page_size;
    loan->lost_pages = 1;
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    return mmap(loan->start + kept, loan->nbytes - kept, PROT_READ, flags, -1, 0) != MAP_FAILED;
}

static void on_bus_error(int number, siginfo_t* info, void* context) {
    if (escape) {
        last_fault = static_cast<char*>(info->si_addr);
        // A handler that wraps this one may have blocked SIGBUS, and the next would then kill the process.
        pthread_sigmask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
        siglongjmp(*escape, 1);
    }
    if (replace_with_zeros(static_cast<char*>(info->si_addr))) return;
    // Not ours: step aside. If the displaced handler passes it back, the default action follows.
    sigaction(number, &displaced, nullptr);
    displaced = {};
    raise(number);
}

// Puts the handler in place, also if somebody has replaced it since.
static void install() {
    struct sigaction ours = {}, before;
    ours.sa_sigaction = on_bus_error;
    ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    sigaction(SIGBUS, &ours, &before);
    if (before.sa_sigaction != on_bus_error) displaced = before;
}

// False if `routine` was cut short. It must hold no lock and own nothing that needs a destructor.
static bool run(void (*routine)(void*), void* argument) {
    sigjmp_buf landing;
    if (sigsetjmp(landing, 0)) {
        escape = nullptr;
        return false;
    }
    escape = &landing;
    routine(argument);
    escape = nullptr;
    return true;
}

}  // namespace bus_guard
