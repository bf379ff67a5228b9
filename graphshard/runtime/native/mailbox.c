/* In a round, each member writes a letter into its box, and reads the others' once all have.
 *
 * A box has two letters, used in turn. Whoever has seen all members begin a round knows that none
 * still reads the letter of the round before.
 */

#include "mailbox.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

enum { LETTER = 1 << 17, SPINS = 256, SHORT_SUM = 1 << 12 };
static const double FIRST_CHECK = 0.001, LAST_CHECK = 0.05, PATIENCE = 0.02; /* seconds */
static const struct timespec NAP = {0, 100000};

typedef struct Box {
  _Alignas(128) _Atomic uint64_t rounds;
  uint64_t totals[2]; /* the length of the whole collective, on which the members must agree */
  _Alignas(128) char letters[2][LETTER];
} Box;

const size_t graphshard_box_bytes = sizeof(Box);

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static uint64_t rounds(const Mailbox *m, size_t member) {
  return atomic_load_explicit(&m->boxes[member].rounds, memory_order_acquire);
}

static void *next_letter(const Mailbox *m) {
  return m->boxes[m->index].letters[(rounds(m, m->index) + 1) % 2];
}

static const void *letter(const Mailbox *m, size_t member) {
  return m->boxes[member].letters[rounds(m, m->index) % 2];
}

/* Spins briefly, then lets other processes have the core, and at last sleeps. */
static enum Outcome await(Mailbox *m, size_t member, uint64_t round) {
  for (int spin = 0; spin < SPINS; spin++) {
    if (rounds(m, member) >= round) return DONE;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  for (double start = now(), check = FIRST_CHECK; rounds(m, member) < round;) {
    double waited = now() - start;
    if (waited > check) {
      check = waited + (waited < LAST_CHECK ? waited : LAST_CHECK);
      m->may_wait = 0;
      m->waiting(waited);
      if (!m->may_wait) return INTERRUPTED;
    }
    waited < PATIENCE ? sched_yield() : nanosleep(&NAP, NULL);
  }
  return DONE;
}

static enum Outcome exchange(Mailbox *m, uint64_t total) {
  uint64_t round = rounds(m, m->index) + 1;
  m->boxes[m->index].totals[round % 2] = total;
  atomic_store_explicit(&m->boxes[m->index].rounds, round, memory_order_release);
  for (size_t member = 0; member < m->size; member++) {
    if (await(m, member, round) != DONE) return INTERRUPTED;
    if (m->boxes[member].totals[round % 2] != total) return UNEQUAL;
  }
  return DONE;
}

/* Adds in the members' order, so that all get the same bits. */
static void add_letters(const Mailbox *m, size_t start, size_t count, float *restrict total) {
  const float *first = letter(m, 0), *next = letter(m, 1);
  for (size_t at = 0; at < count; at++) total[at] = first[start + at] + next[start + at];
  for (size_t member = 2; member < m->size; member++) {
    next = letter(m, member);
    for (size_t at = 0; at < count; at++) total[at] += next[start + at];
  }
}

/* `total` may be `x`. */
enum Outcome graphshard_sum(Mailbox *m, const float *x, float *total, size_t count) {
  enum Outcome outcome;
  for (size_t done = 0, length; done < count; done += length) {
    length = least(count - done, LETTER / sizeof(float));
    memcpy(next_letter(m), x + done, length * sizeof(float));
    if ((outcome = exchange(m, count)) != DONE) return outcome;
    if (m->size == 2 || length <= SHORT_SUM) {
      add_letters(m, 0, length, total + done);
      continue;
    }
    /* Each member adds a share, and a second round hands the shares out. */
    size_t share = (length + m->size - 1) / m->size, start = least(m->index * share, length);
    add_letters(m, start, least(share, length - start), next_letter(m));
    if ((outcome = exchange(m, count)) != DONE) return outcome;
    for (start = 0; start < length; start += share)
      memcpy(total + done + start, letter(m, start / share),
             least(share, length - start) * sizeof(float));
  }
  return DONE;
}

/* Fills `all` with the members' bytes, which have `lengths`. */
enum Outcome graphshard_gather(Mailbox *m, const char *own, char *all, const size_t *lengths) {
  size_t longest = 0, total = 0;
  for (size_t member = 0; member < m->size; total += lengths[member++])
    if (lengths[member] > longest) longest = lengths[member];
  for (size_t done = 0; done < longest; done += LETTER) {
    if (done < lengths[m->index])
      memcpy(next_letter(m), own + done, least(lengths[m->index] - done, LETTER));
    enum Outcome outcome = exchange(m, total);
    if (outcome != DONE) return outcome;
    for (size_t member = 0, start = 0; member < m->size; start += lengths[member++])
      if (done < lengths[member])
        memcpy(all + start + done, letter(m, member), least(lengths[member] - done, LETTER));
  }
  return DONE;
}

/* Starts again. No member may be in a collective, or begin one before all have done this. */
void graphshard_empty(Mailbox *m) { atomic_store(&m->boxes[m->index].rounds, 0); }
