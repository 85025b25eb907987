/* Notes this process's Ctrl-Cs, which its workers do not get. Closing has to know of one: it often happens
 * in a destructor, while the KeyboardInterrupt is on its way up or after it was caught. */
#ifndef SLAB_INTERRUPTS_H
#define SLAB_INTERRUPTS_H

#include <stdint.h>

/* Puts a handler in front of SIGINT's handler, until someone sets another. Python's view of the handler
 * stays as it is. Call it with the GIL. */
void interrupts_watch(void);

int64_t interrupts_latest_ms(void); /* by proc_now_ms(), and 0 before the first */

#endif
