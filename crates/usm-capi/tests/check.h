/* Checks that end the program with the failed line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <usm.h>

#define CHECK(holds)                                                                       \
    do {                                                                                   \
        if (!(holds)) {                                                                    \
            fprintf(stderr, "%s:%d: %s is false; last error: %s\n", __FILE__, __LINE__,    \
                    #holds, usm_last_error());                                             \
            exit(1);                                                                       \
        }                                                                                  \
    } while (0)
#define OK(call) CHECK((call) == USM_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(usm_last_error(), words))
#define REFUSED(call, words) FAILS(call, USM_INVALID_ARGUMENT, words)
