// See threads.h. No OpenMP header or flag is needed, which Apple's compiler lacks: build.py hands over the functions.

#include "threads.h"

#include <sched.h>

struct Team {
    Job *job;
    const void *arguments;
    int64_t n_shares;
    _Alignas(128) _Atomic int64_t arrived, items;  // on cache lines of their own, as threads write to them
    _Alignas(128) _Atomic int64_t round;
};

// PyTorch's stable C interface has the first from 2.10 on. Before that, the way to its threads is its OpenMP runtime.
struct {
    int32_t (*parallel_for)(int64_t from, int64_t to, int64_t grain, void (*run)(int64_t, int64_t, void *), void *team);
    void (*omp_parallel)(void (*run)(void *), void *team, unsigned threads, unsigned flags);
    int (*omp_thread)(void), (*omp_threads)(void);
} pytorch;

static void run_shares(int64_t from, int64_t to, void *context) {
    Team *team = context;
    team->job(team->arguments, &(Thread){{from, to}, team->n_shares, team});
}

static void run_omp_thread(void *context) {
    Team *team = context;
    Range shares = part_of(team->n_shares, pytorch.omp_thread(), pytorch.omp_threads());
    run_shares(shares.from, shares.to, team);
}

void in_parallel(Job *job, const void *arguments, int32_t threads) {
    Team team = {.job = job, .arguments = arguments, .n_shares = threads};
    if (threads > 1 && pytorch.parallel_for) pytorch.parallel_for(0, threads, 1, run_shares, &team);
    else if (threads > 1 && pytorch.omp_parallel) pytorch.omp_parallel(run_omp_thread, &team, threads, 0);
    else run_shares(0, threads, &team);
}

// It counts shares, not threads, so it need not know how many threads came. It spins, as a stage takes microseconds.
void barrier(const Thread *me) {
    Team *team = me->team;
    if (!team) return;
    int64_t round = atomic_load(&team->round);
    int64_t mine = me->shares.to - me->shares.from;
    if (atomic_fetch_add(&team->arrived, mine) + mine == me->n_shares) {
        atomic_store_explicit(&team->arrived, 0, memory_order_relaxed);
        atomic_store_explicit(&team->items, 0, memory_order_relaxed);
        atomic_store_explicit(&team->round, round + 1, memory_order_release);
    }
    for (int64_t spins = 0; atomic_load(&team->round) == round; spins++) {
        if (spins > 2000) sched_yield();  // the others may be waiting for this very core
#if defined(__x86_64__)
        __asm__ volatile("pause");
#elif defined(__aarch64__)
        __asm__ volatile("isb");  // ARM's own `yield` takes no time at all
#endif
    }
}

int64_t next_item(const Thread *me) { return atomic_fetch_add(&me->team->items, 1); }
