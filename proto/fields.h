/* Copies the fields that a list macro names between a message and a struct. */
#pragma once

#define COPY(field) destination->field = (__typeof__(destination->field))source->field;
#define COPY_AND_CHECK(field)                                                                      \
    COPY(field)                                                                                    \
    misfit = destination->field == source->field ? misfit : #field;

#define FOR_FIELDS(FIELDS, STEP, to, from)                                                         \
    do {                                                                                           \
        __typeof__(*(to)) *destination = (to);                                                     \
        __typeof__(*(from)) *source = (from);                                                      \
        if (source) {                                                                              \
            FIELDS(STEP)                                                                           \
        }                                                                                          \
    } while (0)
