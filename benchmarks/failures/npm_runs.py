"""Failing runs of npm."""

import gzip
import io
import json
import tarfile

from case import NAMES, Case, each, edited, text


def _manifest(name: str, version: str = "1.0.0", **fields: object) -> str:
    return json.dumps({"name": name, "version": version, **fields}, indent=2)


def _tarball(manifest: str) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        member = tarfile.TarInfo("package/package.json")
        member.size = len(manifest)
        tar.addfile(member, io.BytesIO(manifest.encode()))
    return gzip.compress(archive.getvalue(), mtime=0)


_TESTS = edited(
    {
        "package.json": _manifest("shop", scripts={"test": "node --test --test-reporter=tap"}),
        **each(
            "src/@name@.js",
            """
            exports.total = (order) => {
              if (!order) throw new Error("an order is required");
              return (order.lines ?? []).reduce((sum, line) => sum + line.price, 0);
            };
            """,
        ),
        "test/totals.test.js": text("""
            const assert = require("node:assert/strict");
            const { readdirSync } = require("node:fs");
            const { describe, it } = require("node:test");

            for (const file of readdirSync("src")) {
              const { total } = require(`../src/${file}`);
              describe(file, () => {
                it("adds the lines", () => assert.equal(total({ lines: [{ price: 3 }] }), 3));
                it("accepts a draft", () => assert.equal(total({}), 0));
                it("throws an error without an order", () => assert.throws(() => total()));
              });
            }
            """),
    },
    "src/payments.js",
    "(order.lines ?? [])",
    "order.lines",
)

_INSTALL_SCRIPT = {
    "package.json": _manifest("shop", dependencies={"fast-codec": "file:vendor/fast-codec"}),
    "vendor/fast-codec/package.json": _manifest(
        "fast-codec", "2.4.0", scripts={"install": "node install.js"}
    ),
    "vendor/fast-codec/install.js": text("""
        const { execFileSync } = require("node:child_process");

        console.error("codec WARN no prebuilt binary for this platform, building from source");
        execFileSync("make", ["-k"], { stdio: "inherit" });
        """),
    "vendor/fast-codec/Makefile": text("""
        CC = gcc
        CFLAGS = -fPIC -Wall -Wextra

        codec.node: $(patsubst %.c,%.o,$(sort $(wildcard src/*.c)))
        \t$(CC) -shared -o $@ $^
        """),
    **each(
        "vendor/fast-codec/src/@name@.c",
        """
        int encode_@name@(const char *input, unsigned length, char **error)
        {
            int sum = 0;
            for (int i = 0; i < length; i++) sum += input[i];
            return sum;
        }
        """,
        NAMES[:20],
    ),
    "vendor/fast-codec/src/compress.c": "#include <squash/frame.h>\n",
}

_PACKAGES = NAMES[:10]
_WORKSPACES = edited(
    {
        "package.json": _manifest("shop", private=True, workspaces=["packages/*"]),
        "scripts/bundle.js": text("""
            const path = require("node:path");
            const { createHash } = require("node:crypto");

            const { entries } = require(path.resolve("bundle.config.js"));
            console.log(`building ${process.env.npm_package_name} for production...`);
            for (const entry of entries) {
              for (const kind of ["js", "js.map", "css"]) {
                const name = process.env.npm_package_name + entry + kind;
                const hash = createHash("sha256").update(name).digest();
                const size = (hash[9] / 3).toFixed(2);
                console.log(`dist/${entry}-${hash.toString("hex", 0, 4)}.${kind}  ${size} kB`);
              }
            }
            console.warn("(!) Some chunks are larger than 50 kB after minification.");
            console.log("built with 0 errors and 1 warning");
            """),
        **each(
            "packages/@name@/package.json",
            _manifest("@shop/@name@", scripts={"build": "node ../../scripts/bundle.js"}),
            _PACKAGES,
        ),
        **each(
            "packages/@name@/bundle.config.js",
            'exports.entries = ["index", "list", "detail", "editor", "ErrorBoundary", "vendor"];\n',
            _PACKAGES,
        ),
    },
    "packages/baskets/bundle.config.js",
    "exports.",
    'const icons = require("@shop/icon-loader");\nexports.',
)

_VENDORED = {
    **{
        f"{name}-{part}": _manifest(f"{name}-{part}")
        for name in NAMES
        for part in ("api", "model", "theme", "widgets")
    },
    "view-core": _manifest("view-core", "19.1.0"),
    "view-table": _manifest("view-table", "4.2.0", peerDependencies={"view-core": "^17.0.0"}),
}
_PEERS = {
    "package.json": _manifest(
        "shop", dependencies={name: f"file:vendor/{name}.tgz" for name in _VENDORED}
    ),
    **{f"vendor/{name}.tgz": _tarball(manifest) for name, manifest in _VENDORED.items()},
}

_PIPELINE = edited(
    {
        "package.json": _manifest(
            "shop",
            scripts={
                "lint": "node scripts/lint.js",
                "locales": "node scripts/locales.js",
                "build": "npm run lint && npm run locales",
            },
        ),
        **each(
            "src/@name@.js",
            """
            var cache = {};
            exports.find = (id) => {
              if (id == null) console.error("no id for @name@");
              return cache[id];
            };
            exports.isEmpty = () => Object.keys(cache).length == 0;
            """,
        ),
        **each("locales/@name@.json", '{\n  "title": "@Name@",\n  "error": "Try again"\n}\n'),
        "scripts/lint.js": text("""
            const fs = require("node:fs");

            const rules = [
              [/\\bvar /, "Unexpected var, use let or const instead", "no-var"],
              [/ == /, "Expected '===' and instead saw '=='", "eqeqeq"],
              [/console\\./, "Unexpected console statement", "no-console"],
            ];
            let count = 0;
            for (const file of fs.readdirSync("src")) {
              console.log(`\\n${fs.realpathSync(`src/${file}`)}`);
              fs.readFileSync(`src/${file}`, "utf8").split("\\n").forEach((line, row) => {
                for (const [pattern, message, rule] of rules) {
                  const column = line.search(pattern);
                  if (column < 0) continue;
                  console.log(`  ${row + 1}:${column + 1}  warning  ${message}  ${rule}`);
                  count++;
                }
              });
            }
            console.log(`\\n${count} problems (0 errors, ${count} warnings)`);
            """),
        "scripts/locales.js": text("""
            const fs = require("node:fs");

            for (const file of fs.readdirSync("locales")) {
              const messages = require(`../locales/${file}`);
              console.log(`compiled ${file}: ${Object.keys(messages).length} messages`);
            }
            """),
    },
    "locales/receipts.json",
    '"Try again"',
    '"Try again",',
)

CASES = (
    Case(
        "test",
        _TESTS,
        "npm test",
        "Cannot read properties of undefined (reading 'reduce')",
    ),
    Case(
        "install-script",
        _INSTALL_SCRIPT,
        "npm install --offline",
        "squash/frame.h: No such file or directory",
    ),
    Case(
        "workspaces",
        _WORKSPACES,
        "npm run build --workspaces",
        "Cannot find module '@shop/icon-loader'",
    ),
    Case(
        "peer-conflict",
        _PEERS,
        "npm install --offline --loglevel=silly",
        'peer view-core@"^17.0.0" from view-table@4.2.0',
    ),
    Case(
        "chained-scripts",
        _PIPELINE,
        "npm run build",
        "SyntaxError: /workspace/locales/receipts.json",
    ),
)
