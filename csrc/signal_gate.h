/* Holds back chosen signals for a moment, whichever thread the kernel gives them to. Blocking them would
 * not do, because another thread would take them. Cheap enough for every batch: two system calls a signal.
 * Only the main thread, where Python runs its handlers, passes the gate. It may do so recursively.
 * A fork starts with the gate open, and without the signals that its parent holds. */
#ifndef SLAB_SIGNAL_GATE_H
#define SLAB_SIGNAL_GATE_H

#include <stdbool.h>

enum { GATE_LAST_SIGNAL = 64 };

void gate_set_main_thread(unsigned long thread);

/* True if the caller should now name the signals to defer. Always matched by gate_leave. */
bool gate_enter(void);
void gate_defer(int signum);

/* Puts the handlers back, and sends each signal that came meanwhile again, once. */
void gate_leave(void);

#endif
