"""Failing runs of gcc and g++."""

from case import NAMES, Case, each, edited, repeated, text

_MODULES = NAMES[:24]

# This project builds, with three warnings in each module.
_PROJECT = {
    "Makefile": text("""
        CC = gcc
        CFLAGS = -std=c11 -Wall -Wextra -Iinclude $(EXTRA_CFLAGS)
        OBJECTS = $(patsubst %.c,%.o,$(sort $(wildcard src/*.c)))
        TOOLS = $(patsubst %.c,%,$(sort $(wildcard tools/*.c)))

        all: $(TOOLS)

        libshop.a: $(OBJECTS)
        \t$(AR) rcs $@ $^

        $(TOOLS): %: %.c libshop.a
        \t$(CC) $(CFLAGS) -o $@ $^
        """),
    "include/shop.h": text("""
        #include <stddef.h>
        #include <stdio.h>

        struct record {
            long id;
            int quantity;
            const char *title;
        };
        """)
    + repeated("int @name@_sum(const struct record *rows, size_t count, int flags);\n", _MODULES),
    **each(
        "src/@name@.c",
        """
        #include "shop.h"

        int @name@_sum(const struct record *rows, size_t count, int flags)
        {
            int error_count = 0;
            int sum = 0;
            for (int i = 0; i < count; i++) {
                puts(rows[i].title);
                sum += rows[i].quantity * @n@;
            }
            return sum;
        }
        """,
        _MODULES,
    ),
    **each(
        "tools/dump_@name@.c",
        """
        #include "shop.h"

        int main(int argc, char **argv)
        {
            struct record row = {@n@, 1};
            return @name@_sum(&row, 0, 0);
        }
        """,
        _MODULES[:10],
    ),
}

_TEMPLATES = {
    "report.cpp": text("""
        #include <algorithm>
        #include <iostream>
        #include <map>
        #include <string>
        #include <vector>

        struct Order {
            long id;
            std::string customer;
        };

        int main()
        {
            std::map<std::string, std::vector<Order>> days{{"monday", {{2, "b"}, {1, "a"}}}};
            for (auto &[day, orders] : days) {
                std::sort(orders.begin(), orders.end());
                std::cout << day << ' ' << orders.front().id << '\\n';
            }
        }
        """),
}

# The enumeration lacks one comma, so each constant after it is undeclared.
_CASCADE = edited(
    {
        "status.h": "enum status {\n"
        + repeated("STATUS_@NAME@_OK,\nSTATUS_@NAME@_ERROR,\n")
        + "};\n",
        "status.c": '#include "status.h"\n\n'
        + "const char *status_text(enum status status)\n{\nswitch (status) {\n"
        + repeated("""
            case STATUS_@NAME@_OK: return "@name@: done";
            case STATUS_@NAME@_ERROR: return "@name@: failed";
            """)
        + '}\nreturn "unknown";\n}\n',
    },
    "status.h",
    "STATUS_BASKETS_OK,",
    "STATUS_BASKETS_OK",
)

CASES = (
    Case(
        "keep-going",
        edited(_PROJECT, "src/invoices.c", "rows[i].quantity", "rows[i].amount"),
        "make -k",
        "has no member named \u2018amount\u2019",
    ),
    Case(
        "template",
        _TEMPLATES,
        "g++ -std=c++17 -Wall -o report report.cpp",
        "no match for \u2018operator<\u2019 (operand types are \u2018Order\u2019",
    ),
    Case(
        "warning-as-error",
        edited(_PROJECT, "src/coupons.c", "puts(", "printf("),
        "make -k EXTRA_CFLAGS=-Werror=format-security",
        "format not a string literal and no format arguments",
    ),
    Case(
        "linker",
        edited(_PROJECT, "src/audits.c", "int audits_sum(", "int audit_sum("),
        "make -k",
        "undefined reference to `audits_sum'",
    ),
    Case(
        "cascade",
        _CASCADE,
        "gcc -Wall -c status.c",
        "before \u2018STATUS_BASKETS_ERROR\u2019",
    ),
)
