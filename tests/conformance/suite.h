/* How a case is declared. It starts with `near` and `far` open, and no QP. */
#pragma once

#include "tests/conformance/fixture/holdings.h"

struct test_case {
    const char *file, *name;
    void (*run)(void);
};

void add_case(const struct test_case *test_case);

#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        static const struct test_case entry = {__FILE__, #name, name};                             \
        add_case(&entry);                                                                          \
    }                                                                                              \
    static void name(void)
