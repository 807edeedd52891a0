/* What every libFuzzer target needs. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Ends the run, so that libFuzzer saves the input. */
#define require(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, __VA_ARGS__);                                                          \
            fputc('\n', stderr);                                                                   \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

/* The fuzzer's bytes, read as choices. Past the end every choice is 0. */
struct input {
    const uint8_t *data;
    size_t left;
};

static inline uint8_t input_byte(struct input *input)
{
    if (!input->left)
        return 0;
    input->left--;
    return *input->data++;
}

/* Mostly small, or next to a power of two, since limits lie there. */
static inline uint64_t input_number(struct input *input)
{
    uint8_t form = input_byte(input);
    uint64_t value = 0;

    if (form < 128)
        return form;
    if (form < 192)
        return (UINT64_C(1) << (form - 128)) + (int8_t)input_byte(input) / 32;
    if (form >= 224)
        return (uint64_t)form - 256;
    for (unsigned i = 0; i <= form % 8U; i++)
        value = value << 8 | input_byte(input);
    return value;
}
