// Error handling: a function returns NULL or an error message.
#pragma once

// NULL, or a message that stays valid until this thread's next call of `format_error`.
typedef const char *Error;

__attribute__((format(printf, 1, 2), returns_nonnull)) Error format_error(const char *format, ...);

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        Error error_ = (call);                                                                                         \
        if (error_)                                                                                                    \
            return error_;                                                                                             \
    } while (0)

#define EXPORTED __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { MESSAGE_BYTES = 1024 };
