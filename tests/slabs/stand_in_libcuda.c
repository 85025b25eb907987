/* Loaded in place of NVIDIA's libcuda.so.1, so that the real cuda-bindings can be tested without a GPU.
 *
 * It keeps the driver API's rules for primary contexts, events and registrations, and counts each breach.
 * A device's work is a number: it has been given `queued` pieces, and has run `done` of them. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 4, RANGES = 256, DEPTH = 8 };
enum { SUCCESS, INVALID_VALUE, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600 };
enum { ALREADY_REGISTERED = 712, NOT_REGISTERED };
enum { PORTABLE = 1, DISABLE_TIMING = 2 };

/* Read and written by the tests. A refusal is the error code that the call returns. */
struct {
    long version, refuse_register, refuse_record;
    long breaches, depth, events, ranges, registrations;
    long references[DEVICES], queued[DEVICES], done[DEVICES];
} state;

typedef long context; /* a pointer to one is a pointer into state.references */
typedef struct { context *owner; long position; } event;

static context *stack[DEPTH];
static struct { char *start; size_t size; context *owner; } ranges[RANGES];

static int breach(int error) { return state.breaches++, error; }
static context *current(void) { return state.depth ? stack[state.depth - 1] : NULL; }
static long ordinal(context *given) { return given - state.references; }

/* The device whose context registered this address, or -1. */
int registered_on(char *address) {
    for (int i = 0; i < RANGES; i++)
        if (ranges[i].start <= address && address < ranges[i].start + ranges[i].size) return ordinal(ranges[i].owner);
    return -1;
}

static int cuDriverGetVersion(int *version) { return *version = state.version, SUCCESS; }
static int cuDeviceGet(int *device, int at) { return at < DEVICES ? *device = at, SUCCESS : breach(INVALID_VALUE); }

static int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = state.references[device] > 0, SUCCESS;
}

static int cuDevicePrimaryCtxRetain(context **made, int device) {
    if (!state.references[device]++) state.breaches++; /* a context, and its memory, on an unused device */
    return *made = &state.references[device], SUCCESS;
}

static int cuDevicePrimaryCtxRelease(int device) { return --state.references[device] > 0 ? SUCCESS : breach(SUCCESS); }

static int cuCtxPushCurrent(context *given) {
    return state.depth < DEPTH ? stack[state.depth++] = given, SUCCESS : breach(INVALID_VALUE);
}

static int cuCtxPopCurrent(context **popped) {
    return state.depth ? *popped = stack[--state.depth], SUCCESS : breach(INVALID_CONTEXT);
}

static int cuMemHostRegister(char *start, size_t size, unsigned flags) {
    if (!current()) return breach(INVALID_CONTEXT);
    if (flags != PORTABLE || state.ranges == RANGES) return breach(INVALID_VALUE);
    if (registered_on(start) >= 0 || registered_on(start + size - 1) >= 0) return breach(ALREADY_REGISTERED);
    if (state.refuse_register) return state.refuse_register;
    int at = 0;
    while (ranges[at].size) at++;
    ranges[at].start = start, ranges[at].size = size, ranges[at].owner = current();
    return state.ranges++, state.registrations++, SUCCESS;
}

static int cuMemHostUnregister(char *start) {
    for (int i = 0; i < RANGES; i++) {
        if (ranges[i].start != start || !ranges[i].size) continue;
        if (ranges[i].owner != current()) return breach(INVALID_CONTEXT);
        return ranges[i].size = 0, state.ranges--, SUCCESS;
    }
    return NOT_REGISTERED;
}

static int cuEventCreate(event **made, unsigned flags) {
    if (!current() || !(flags & DISABLE_TIMING)) return breach(INVALID_CONTEXT);
    *made = calloc(1, sizeof(event));
    return (*made)->owner = current(), state.events++, SUCCESS;
}

static int cuCtxRecordEvent(context *given, event *mark) {
    if (mark->owner != given) return breach(INVALID_HANDLE);
    if (state.refuse_record) return state.refuse_record;
    return mark->position = state.queued[ordinal(given)], SUCCESS;
}

static int cuEventQuery(event *mark) { return state.done[ordinal(mark->owner)] < mark->position ? NOT_READY : SUCCESS; }

static int cuEventSynchronize(event *mark) {
    if (cuEventQuery(mark)) state.done[ordinal(mark->owner)] = mark->position;
    return SUCCESS;
}

static int cuEventDestroy(event *mark) { return free(mark), state.events--, SUCCESS; }

/* The one name that the bindings link against. They ask it for all others. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
#define ENTRY(each) {#each, each}
    static const struct { const char *name; void *function; } entries[] = {
        ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGet), ENTRY(cuDevicePrimaryCtxGetState),
        ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuDevicePrimaryCtxRelease), ENTRY(cuCtxPushCurrent),
        ENTRY(cuCtxPopCurrent), ENTRY(cuMemHostRegister), ENTRY(cuMemHostUnregister), ENTRY(cuEventCreate),
        ENTRY(cuCtxRecordEvent), ENTRY(cuEventQuery), ENTRY(cuEventSynchronize), ENTRY(cuEventDestroy),
    };
    *function = NULL;
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
        if (!strcmp(name, entries[i].name)) *function = entries[i].function;
    if (found) *found = !*function;
    return SUCCESS;
}
