#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

Error format_error(const char *format, ...) {
    static _Thread_local char message[MESSAGE_BYTES];
    char buffer[MESSAGE_BYTES]; // an argument may point into `message`
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(buffer, sizeof buffer, format, arguments);
    va_end(arguments);
    return memcpy(message, buffer, sizeof buffer);
}
