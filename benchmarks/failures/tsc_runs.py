"""Failing runs of tsc."""

import json

from case import NAMES, Case, each, edited, repeated, text

_OPTIONS = {
    "strict": True,
    "target": "es2020",
    "lib": ["es2020"],
    "module": "commonjs",
    "types": [],
    "skipLibCheck": True,
}


def _configuration(**options: object) -> str:
    return json.dumps({"compilerOptions": _OPTIONS | options, "include": ["src"]}, indent=2)


# The generated client is missing, so every callback that is given to it loses its types.
_GENERATED = {
    "tsconfig.json": _configuration(),
    "src/lib/database.ts": text("""
        import { Client } from "../generated/client";

        export const database = new Client();
        """),
    **each(
        "src/api/@name@.ts",
        """
        import { database } from "../lib/database";

        export const open = () => database.@name@.all().filter((row) => !row.error);
        export const total = () => open().reduce((sum, row) => sum + row.amount, 0);
        """,
    ),
    **each(
        "src/views/@name@.ts",
        """
        import { open } from "../api/@name@";

        export const titles = () => open().map((row, index) => `${index}: ${row.title}`);
        """,
    ),
}

_PACKAGES = NAMES[:28]
_REFERENCES = edited(
    {
        "tsconfig.json": json.dumps(
            {"files": [], "references": [{"path": f"packages/{name}"} for name in _PACKAGES]}
        ),
        **each(
            "packages/@name@/tsconfig.json",
            _configuration(composite=True, rootDir="src", outDir="dist", lib=["es5"]),
            _PACKAGES,
        ),
        **each(
            "packages/@name@/src/errors.ts",
            "export class @Name@Error extends Error {}\n",
            _PACKAGES,
        ),
        **each(
            "packages/@name@/src/index.ts",
            """
            export interface Options { retries: number; timeout: number }

            export const defaults: Options = { retries: @n@, timeout: 30 };
            """,
            _PACKAGES,
        ),
    },
    "packages/deliveries/src/index.ts",
    ", timeout: 30",
    "",
)

# One method has a brace too many, so the parser reads the other methods as statements.
_BRACE = edited(
    {
        "tsconfig.json": _configuration(),
        "src/client.ts": "export class Client {\nprivate rows = new Map<string, string>();\n"
        + repeated(
            """
            async get@Name@(id: string, fallback: string): Promise<string> {
              return this.rows.get("@name@/" + id) ?? fallback;
            }
            """
        )
        + "}\n",
    },
    "src/client.ts",
    '"alerts/" + id) ?? fallback;',
    '"alerts/" + id) ?? fallback; }',
)

# Without its base, the configuration falls back on a library that lacks these methods.
_BASE = {
    "tsconfig.base.json": _configuration(),
    "packages/app/tsconfig.json": json.dumps(
        {"extends": "../tsconfig.base.json", "include": ["src"]}, indent=2
    ),
    **each(
        "packages/app/src/@name@.ts",
        """
        export const byId = new Map<number, string>();
        export const isError = (codes: number[]) => codes.includes(500 + @n@);
        export const code = (id: number) => String(id).padStart(8, "0");
        """,
    ),
}

_ALIAS = edited(
    {
        "tsconfig.json": _configuration(baseUrl=".", paths={"@shared/*": ["src/shared/*"]}),
        **each("src/shared/@name@.ts", "export const limit = @n@;\n", NAMES[:16]),
        **each(
            "src/pages/@name@.ts",
            'import { limit } from "@shared/@name@";\n\nexport const pageSize = limit * 10;\n',
            NAMES[:16],
        ),
    },
    "src/pages/coupons.ts",
    "@shared/coupons",
    "@shared/coupon",
)

CASES = (
    Case(
        "extra-brace",
        _BRACE,
        "tsc --noEmit",
        "src/client.ts(12,1): error TS1434",
    ),
    Case(
        "path-alias",
        _ALIAS,
        "tsc --noEmit --traceResolution --extendedDiagnostics",
        "Cannot find module '@shared/coupon'",
    ),
    Case(
        "missing-module",
        _GENERATED,
        "tsc --noEmit",
        "Cannot find module '../generated/client'",
    ),
    Case(
        "project-references",
        _REFERENCES,
        "tsc --build --pretty --verbose --listEmittedFiles",
        "Property 'timeout' is missing in type",
    ),
    Case(
        "missing-base",
        _BASE,
        "tsc --noEmit -p packages/app",
        "Cannot read file '/workspace/packages/tsconfig.base.json'",
    ),
)
