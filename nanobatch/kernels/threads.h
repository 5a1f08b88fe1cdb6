// Running a job on PyTorch's own threads. A pool of ours would compete with them for the cores.
//
// A job is cut into as many shares as threads were asked for. PyTorch may give fewer: inside another parallel region,
// or under OMP_THREAD_LIMIT. Then some threads hold several shares, and all below works as before.

#pragma once
#include <stdatomic.h>
#include <stdint.h>

typedef struct { int64_t from, to; } Range;
typedef struct Team Team;

typedef struct {
    Range shares;  // this thread's...
    int64_t n_shares;  // ...of this many
    Team *team;  // NULL for a thread that works alone, and so waits at no barrier
} Thread;

typedef void Job(const void *arguments, const Thread *me);

#pragma GCC visibility push(hidden)

// Every thread runs job(arguments, itself). Returns once all are done.
void in_parallel(Job *job, const void *arguments, int32_t threads);

// Wait until all threads are here.
void barrier(const Thread *me);

// 0, 1, 2... each to one thread, starting over after a barrier. For items of work that differ in size.
int64_t next_item(const Thread *me);

#pragma GCC visibility pop

// Of n items, cut into equal parts.
static inline Range part_of(int64_t n, int64_t part, int64_t parts) {
    return (Range){n * part / parts, n * (part + 1) / parts};
}

static inline Range my_part(const Thread *me, int64_t n) {
    return (Range){n * me->shares.from / me->n_shares, n * me->shares.to / me->n_shares};
}
