#define _GNU_SOURCE
#include "jpeg_decode.h"

#include <dlfcn.h>
#include <setjmp.h>

#include "libjpeg.h"

enum {
    MARGIN = 2,     /* Colours are interpolated between columns, but not across the edge of a crop. */
    NARROWEST = 16, /* For a very narrow crop, the library turns to another interpolation. */
    LINES_A_CALL = 4,
};

static struct {
#define AS_FIELD(result, name, parameters) result(*name) parameters;
    LIBJPEG_FUNCTIONS(AS_FIELD)
    int version;
    size_t decompressor_bytes;
} library;

typedef struct {
    decompressor state; /* It comes first, so that the library's pointer to it is one to the session. */
    error_manager errors;
    jmp_buf way_out;
} session;

static void give_up(decompressor *state) { longjmp(((session *)state)->way_out, 1); }

static void give_up_at_a_warning(decompressor *state, int level) {
    if (level < 0) give_up(state);
}

/* Runs `work` with a new decompressor. False if it says so, or if the library objects to anything. */
static bool in_session(bool (*work)(decompressor *, void *), void *context) {
    session now = {0};
    now.state.err = library.std_error(&now.errors);
    now.errors.error_exit = give_up, now.errors.emit_message = give_up_at_a_warning;
    volatile bool has_worked = false;
    if (!setjmp(now.way_out)) {
        library.CreateDecompress(&now.state, library.version, library.decompressor_bytes);
        has_worked = !work || work(&now.state, context);
    }
    library.destroy_decompress(&now.state);
    return has_worked;
}

const char *jpeg_borrow(const char *path) {
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD); /* It is never closed, as Python never unloads a module. */
    if (!handle) return "is not in a shared object";
#define FIND(result, name, parameters) \
    if (!(library.name = (result(*) parameters)dlsym(handle, "jpeg_" #name))) return "does not export jpeg_" #name;
    LIBJPEG_FUNCTIONS(FIND)
    /* A library in the global scope takes over the calls that this one makes to itself, and their states differ. */
    void *global = dlsym(RTLD_DEFAULT, "jpeg_CreateDecompress");
    if (global && global != (void *)library.CreateDecompress) return "is overridden by another one, as by LD_PRELOAD";
    library.version = VERSION_62, library.decompressor_bytes = DECOMPRESSOR_BYTES_62;
    if (in_session(NULL, NULL)) return NULL;
    library.version = VERSION_80, library.decompressor_bytes = DECOMPRESSOR_BYTES_80;
    return in_session(NULL, NULL) ? NULL : "has a binary interface that we do not know";
}

typedef struct {
    image *pixels;
    const jpeg_file *file;
    box part;
    buffer *scratch;
} request;

/* With a step of zero, the lines overwrite each other. */
static bool read_lines(decompressor *state, uint8_t *dst, int64_t step, int64_t count) {
    for (int64_t done = 0, got; done < count; done += got) {
        uint8_t *lines[LINES_A_CALL];
        int64_t asked = least(count - done, LINES_A_CALL);
        for (int64_t at = 0; at < asked; at++) lines[at] = dst + (done + at) * step;
        if (!(got = library.read_scanlines(state, lines, asked))) return false;
    }
    return true;
}

static bool start(decompressor *state, void *context) {
    const jpeg_file *file = ((const request *)context)->file;
    library.mem_src(state, file->data, file->size);
    library.read_header(state, true);
    return library.start_decompress(state) && state->output_height == file->height &&
           state->output_width == file->width && state->output_components == file->channels;
}

bool jpeg_starts(const jpeg_file *file) { return in_session(start, &(request){.file = file}); }

static bool decode(decompressor *state, void *context) {
    const request *asked = context;
    const jpeg_file *file = asked->file;
    box part = asked->part;
    if (!start(state, context)) return false;

    unsigned left = 0, width = file->width;
    if (file->can_crop) {
        int64_t right = least(most(end_of(part.across) + MARGIN, NARROWEST), file->width);
        left = most(least(part.across.start - MARGIN, right - NARROWEST), 0), width = right - left;
        library.crop_scanline(state, &left, &width); /* It moves the left edge to that of a block. */
    }
    /* The library's vector code writes aligned lines past the cache, and we read them again at once. */
    int64_t step = ((width * file->channels + 31) & ~31);
    uint8_t *lines = reserve(asked->scratch, part.down.size * step + 8);
    if (!lines) return false;
    lines += 8;

    int64_t skipped = file->can_crop ? library.skip_scanlines(state, part.down.start) : 0;
    *asked->pixels = interleaved(lines + (part.across.start - left) * file->channels, part.down.size, part.across.size, file->channels);
    asked->pixels->line_step = step;
    return read_lines(state, lines, 0, part.down.start - skipped) && read_lines(state, lines, step, part.down.size);
}

bool jpeg_decode(image *pixels, const jpeg_file *file, box part, buffer *scratch) {
    return in_session(decode, &(request){pixels, file, part, scratch});
}
