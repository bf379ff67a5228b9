/* Collectives among the ranks of one host, through memory that they share. */

#include <stddef.h>
#include <stdint.h>

enum Outcome { INTERRUPTED, DONE, UNEQUAL };

typedef struct {
  struct Box *boxes; /* one for each member */
  size_t index, size;
  void (*waiting)(double seconds); /* called now and then; sets `may_wait`, or the wait ends */
  int may_wait;
} Mailbox;

enum Outcome graphshard_sum(Mailbox *, const float *x, float *total, size_t count);
