/* It compiles only if csrc/pixels/libjpeg.h agrees with the library's header, built for the interface VERSION. */
#include <stddef.h>
#include <stdio.h>

/* One header serves every interface. With this defined, it reads no configuration of its own. */
#include <jconfig.h>
#define JCONFIG_INCLUDED
#undef JPEG_LIB_VERSION
#define JPEG_LIB_VERSION VERSION
#include <jpeglib.h>

#define LIBJPEG_DECOMPRESSOR struct jpeg_decompress_struct
#define LIBJPEG_ERRORS struct jpeg_error_mgr
#include "pixels/libjpeg.h"

#define SAME_FUNCTION(result, name, parameters) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&jpeg_##name), result(*) parameters), #name);
LIBJPEG_FUNCTIONS(SAME_FUNCTION)

#define SAME_FIELD(ours, theirs, name)                                   \
    _Static_assert(offsetof(ours, name) == offsetof(theirs, name), #name); \
    _Static_assert(sizeof((ours *)0)->name == sizeof((theirs *)0)->name, #name);
SAME_FIELD(decompressor, LIBJPEG_DECOMPRESSOR, err)
SAME_FIELD(decompressor, LIBJPEG_DECOMPRESSOR, output_width)
SAME_FIELD(decompressor, LIBJPEG_DECOMPRESSOR, output_height)
SAME_FIELD(decompressor, LIBJPEG_DECOMPRESSOR, output_components)
SAME_FIELD(error_manager, LIBJPEG_ERRORS, error_exit)
SAME_FIELD(error_manager, LIBJPEG_ERRORS, emit_message)

_Static_assert(sizeof(error_manager) == sizeof(LIBJPEG_ERRORS), "the error manager's size");
_Static_assert(sizeof(decompressor) >= sizeof(LIBJPEG_DECOMPRESSOR), "room for the decompressor");
_Static_assert(sizeof(LIBJPEG_DECOMPRESSOR) == (VERSION == VERSION_62 ? DECOMPRESSOR_BYTES_62 : DECOMPRESSOR_BYTES_80),
               "the decompressor's size");
