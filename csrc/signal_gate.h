/* Holds back chosen signals for a moment, whichever thread the kernel gives them to. Blocking them would
 * not do, because another thread would take them. Cheap enough for every batch: two system calls a signal.
 * Only the main thread, where Python runs its handlers, passes the gate. It may do so recursively. */
#ifndef SLAB_SIGNAL_GATE_H
#define SLAB_SIGNAL_GATE_H

#include <stdbool.h>

void gate_set_main_thread(unsigned long thread);

/* True if the caller should now name the signals to defer. Always matched by gate_leave. */
bool gate_enter(void);
void gate_defer(int signum);

/* Puts the handlers back, and raises the signals that came meanwhile. */
void gate_leave(void);

#endif
