// A sampling profiler for Linux on x86-64: the library that each tick of CPU time falls in.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>
#include <ucontext.h>

enum { MOST_TICKS = 1 << 16 };

static void *places[MOST_TICKS];
static atomic_int ticks;

static void tick(int signal, siginfo_t *info, void *context) {
    places[ticks++ % MOST_TICKS] = (void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
}

void start(void) {
    ticks = 0;
    sigaction(SIGPROF,
              &(struct sigaction){.sa_sigaction = tick, .sa_flags = SA_SIGINFO | SA_RESTART}, 0);
    setitimer(ITIMER_PROF, &(struct itimerval){{0, 1000}, {0, 1000}}, 0);
}

// Returns the number of ticks.
int stop(void) {
    setitimer(ITIMER_PROF, &(struct itimerval){0}, 0);
    return ticks < MOST_TICKS ? ticks : MOST_TICKS;
}

const char *library_of(int index) {
    Dl_info found;
    return dladdr(places[index], &found) ? found.dli_fname : "";
}
