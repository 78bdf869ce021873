// The driver for JavaScript; messages.py describes the protocol.
// The code runs on the main thread. A second reads requests, so that it can stop a busy loop.
"use strict";

const fs = require("node:fs");
const threads = require("node:worker_threads");
// These are saved now, since the code's declarations are globals and may have any name.
const { Buffer, Error, JSON, Map, Object, Promise, String, process } = globalThis;
const { clearImmediate, clearTimeout, setImmediate, setTimeout } = globalThis;
const { closeSync, fstatSync, openSync, statSync, writeSync } = fs;
const { O_WRONLY } = fs.constants;

const MAX_TEXT_LENGTH = 2 * 1024 * 1024;
const GRACE_MS = 100;
const NODE_INTERNALS = /^node:(internal\/|vm$|async_hooks$)/;
const GUARD = "$stillWanted";

async function watch({ path, answered }) {
  const requests = new (require("node:net").Socket)({ fd: openSync(path, "r"), writable: false });
  const inspector = new (require("node:inspector").Session)();
  const post = (message) => threads.parentPort.postMessage(message);
  let requestCount = 0;

  async function interrupt() {
    post({ type: "interrupt" });
    if (Atomics.wait(answered, 0, requestCount - 1, GRACE_MS) !== "timed-out") return;
    inspector.connectToMainThread();
    // The inspector answers once it has cut something short, so there must be something to cut.
    const reminder = setInterval(post, 10, { type: "interrupt" });
    await new Promise((resolve) => inspector.post("Runtime.terminateExecution", resolve));
    clearInterval(reminder);
    inspector.disconnect();
    post({ type: "interrupt", wasCutShort: true });
  }

  post({ type: "ready" });
  let unread = Buffer.alloc(0);
  for await (const chunk of requests) {
    unread = Buffer.concat([unread, chunk]);
    for (;;) {
      const start = unread.indexOf("\n") + 1;
      if (start === 0) break;
      const [type, ...words] = unread.toString("utf8", 0, start - 1).split(" ");
      const end = start + Number(words.pop());
      if (unread.length < end) break;
      if (type === "interrupt") await interrupt();
      else {
        requestCount += 1;
        const code = unread.toString("utf8", start, end);
        post({ type, number: requestCount, paths: words, code });
      }
      unread = unread.subarray(end);
    }
  }
}

// Splits code into its function declarations and an async function that does the rest. Top-level
// declarations become assignments to globals, which any later call may declare again. Every line
// keeps its number.
function translate(code) {
  const program = require("internal/deps/acorn/acorn/dist/acorn").parse(code, {
    ecmaVersion: "latest",
    allowAwaitOutsideFunction: true,
    allowHashBang: true,
    allowImportExportEverywhere: true,
    allowReturnOutsideFunction: true,
  });
  const names = [];
  const edits = [];
  const insert = (at, text) => edits.push([at, at, text]);
  const newlines = (start, end) => code.slice(start, end).replace(/[^\n]/g, "");
  const replace = (start, end, text) => edits.push([start, end, text + newlines(start, end)]);

  function declare(pattern) {
    if (pattern?.type === "Identifier") names.push(pattern.name);
    else if (pattern) {
      const { properties, elements, value, left, argument } = pattern;
      (properties ?? elements ?? [value ?? left ?? argument]).forEach(declare);
    }
  }

  function visit(node, parent) {
    if (typeof node?.type !== "string" || /Function|Class/.test(node.type)) return;
    if (node.type === "VariableDeclaration" && (node.kind === "var" || parent === program)) {
      const isStatement = parent.init !== node && parent.left !== node;
      replace(node.start, node.start + node.kind.length, isStatement ? "void (" : "");
      for (const { id, init } of node.declarations) {
        declare(id);
        if (!init && node.kind === "let") insert(id.end, " = void 0");
      }
      if (isStatement) replace(node.declarations.at(-1).end, node.end, ");");
      return;
    }
    const isLoop = /^(For|While|DoWhile)/.test(node.type);
    for (const child of Object.values(node).flat()) {
      if (isLoop && child === node.body) insert(child.start, `{${GUARD}();`);
      visit(child, node);
      if (isLoop && child === node.body) insert(child.end, "}");
    }
  }

  function importing({ specifiers, source, attributes = [] }) {
    const given = attributes.map(({ start, end }) => code.slice(start, end));
    const load = `await import(${source.raw}${given.length ? `, {with: {${given}}}` : ""})`;
    const bindings = specifiers.map(({ type, imported, local }) => {
      declare(local);
      let key = "";
      if (imported) key = `.${imported.name}`;
      else if (type.includes("Default")) key = ".default";
      return `${local.name} = (${load})${key};`;
    });
    return bindings.join("") || `${load};`;
  }

  const statements = program.body.filter(({ type }) => type !== "EmptyStatement");
  const strict = statements.some(({ directive }) => directive === "use strict");
  const prologue = strict ? '"use strict";' : "";
  let functions = prologue;
  let functionsEnd = 0;
  if (code.startsWith("#!")) replace(0, 2, "//");
  for (let node of statements) {
    insert(node.start, `;${GUARD}();`);
    if (node.declaration?.id || node.declaration?.declarations) {
      replace(node.start, node.declaration.start, ""); // `export` means nothing here.
      node = node.declaration;
    }
    if (node.type === "FunctionDeclaration") {
      declare(node.id);
      functions += newlines(functionsEnd, node.start) + code.slice(node.start, node.end);
      functionsEnd = node.end;
      replace(node.start, node.end, "");
    } else if (node.type === "ClassDeclaration") {
      declare(node.id);
      insert(node.start, `${node.id.name} = `);
    } else if (node.type === "ImportDeclaration") {
      replace(node.start, node.end, importing(node));
    } else if (node.type === "ExpressionStatement" && node === statements.at(-1)) {
      // A closing `main()` is waited for; a promise that is only named or stored is not.
      insert(node.start, `return {wait: ${node.expression.type === "CallExpression"}, value: (`);
      replace(node.end - (code[node.end - 1] === ";"), node.end, ")}");
    } else visit(node, program);
  }
  let body = "";
  let copied = 0;
  for (const [start, end, text] of edits) {
    body += code.slice(copied, start) + text;
    copied = end;
  }
  body += code.slice(copied);
  return { names, functions, body: `(async (${GUARD}) => {${prologue}${body}\n})` };
}

function serve(requestsPath, repliesPath) {
  const { AsyncLocalStorage, createHook } = require("node:async_hooks");
  const Module = require("node:module");
  const { Readable, Writable } = require("node:stream");
  const { inspect, types } = require("node:util");
  const { Script } = require("node:vm");

  const hooks = require("internal/test/binding").internalBinding("async_wrap");
  const replies = openSync(repliesPath, "w");
  const answered = new Int32Array(new SharedArrayBuffer(4));
  const pause = Atomics.wait.bind(null, new Int32Array(new SharedArrayBuffer(4)), 0, 0);
  const descriptors = [1, 2];
  const cells = new Map();
  // Each callback belongs to the call that set it up. What it prints after that call is dropped.
  const callContext = new AsyncLocalStorage();
  const STOP = Symbol("the call has ended");
  const provided = {};
  let current = null;
  let load;
  // A callback that is cut short skips Node's bookkeeping of what keeps its loop alive.
  let countsPendingWork = true;
  const isLate = () => current === null || (callContext.getStore() ?? current) !== current;

  function writeAll(fd, bytes) {
    for (let done = 0; done < bytes.length; ) {
      try {
        done += writeSync(fd, bytes, done);
      } catch (error) {
        if (error.code !== "EAGAIN") throw error; // A child Node makes our pipe non-blocking.
        pause(1);
      }
    }
  }
  const send = (message) => writeAll(replies, Buffer.from(`\n${JSON.stringify(message)}\n`));

  // It keeps no state that an interruption could leave half changed, and it cannot be closed.
  function output(index) {
    const stream = new Writable({ emitClose: false });
    stream.fd = index + 1;
    stream.write = (data, ...rest) => {
      const bytes = typeof data === "string"
        ? Buffer.from(data, typeof rest[0] === "string" ? rest[0] : "utf8")
        : Buffer.from(data.buffer, data.byteOffset, data.byteLength);
      if (!isLate()) {
        // Two pipes keep no order between them, so the other gets a moment to be read.
        if ((current.wroteTo ?? index) !== index && current.pauses++ < 200) pause(1);
        current.wroteTo = index;
        writeAll(descriptors[index], bytes);
      }
      if (typeof rest.at(-1) === "function") process.nextTick(rest.at(-1));
      return true;
    };
    stream.end = (data, ...rest) => {
      if (typeof data === "function") stream.write("", data);
      else stream.write(data ?? "", ...rest);
      process.nextTick(() => stream.emit("finish"));
      return stream;
    };
    stream.destroy = () => stream;
    return stream;
  }

  // Node has no dup2, but a file that is opened takes the lowest free descriptor. Another thread
  // may get there first; if it does not let go soon, this call makes do with another number.
  function redirect(path, index) {
    try {
      const held = fstatSync(descriptors[index]);
      const wanted = statSync(path);
      const isSame = held.ino === wanted.ino && held.dev === wanted.dev;
      if (isSame && descriptors[index] === index + 1) return;
      if (process._getActiveRequests().length) pause(20); // Let the thread pool finish its work.
      closeSync(descriptors[index]);
    } catch {} // The code closed it.
    const misses = [];
    let fd = openSync(path, O_WRONLY);
    while (fd !== index + 1 && misses.length < 100) {
      misses.push(fd);
      pause(1);
      fd = openSync(path, O_WRONLY);
    }
    for (const miss of misses) closeSync(miss);
    descriptors[index] = fd;
  }

  // A child that an earlier call's timer starts must not inherit this call's pipes.
  function muteLateChildren(owner, method) {
    const start = owner[method];
    const mute = (to, n) => {
      const fd = to === "inherit" ? n : (to?.fd ?? to);
      return fd === 1 || fd === 2 ? "ignore" : to;
    };
    owner[method] = function (options) {
      const stdio = options.stdio === "inherit" ? Array(3).fill("inherit") : options.stdio;
      if (isLate() && Array.isArray(stdio)) options.stdio = stdio.map(mute);
      return start.call(this, options);
    };
  }

  function define(name, value, target = globalThis) {
    const fixed = Object.getOwnPropertyDescriptor(target, name)?.configurable === false;
    const open = { writable: true, configurable: true, enumerable: true };
    Object.defineProperty(target, name, fixed ? { value } : { value, ...open });
  }

  // A module in the working folder, whose `require` and `import` the code borrows.
  function moduleHere() {
    const here = new Module(".");
    here.filename = `${process.cwd()}/[cell]`;
    here.paths = Module._nodeModulePaths(process.cwd());
    const source = "return {require, __filename, __dirname, load: (a, b) => import(a, b)}";
    const { load, ...globals } = here._compile(source, here.filename);
    globals.require.main = here;
    Object.assign(globals, { module: here, exports: here.exports });
    for (const [name, value] of Object.entries(globals)) {
      if (globalThis[name] !== provided[name]) continue; // The code has its own.
      provided[name] = value;
      define(name, value);
    }
    return (name, _, given = {}) => load(name, given.type && { with: given, assert: given });
  }

  async function evaluate(call, code) {
    const filename = `<cell ${call.number}>`;
    const cell = { lines: code.split("\n") };
    cells.set(filename, cell);
    let parts;
    try {
      parts = translate(code);
    } catch (error) {
      if (!error.loc) throw error;
      const { line, column } = error.loc;
      const message = error.message.replace(/ \(\d+:\d+\)$/, "");
      const from = Math.max(column - 100, 0);
      const marked = `${cell.lines[line - 1]?.substr(from, 200)}\n${" ".repeat(column - from)}^`;
      const traceback = `${filename}:${line}\n${marked}\nSyntaxError: ${message}`;
      return failure("SyntaxError", message, traceback);
    }
    const options = { filename, importModuleDynamically: (...given) => load(...given) };
    // Kept, because Node 18 crashes on an `import()` from a script that has been collected.
    cell.scripts = [parts.functions, parts.body].map((source) => new Script(source, options));
    for (const name of parts.names) define(name, globalThis[name]);
    const [, body] = cell.scripts.map((part) => part.runInThisContext({ displayErrors: false }));
    const last = await body(() => {
      if (call !== current) throw STOP;
    });
    const value = last?.wait && types.isPromise(last.value) ? await last.value : last?.value;
    await new Promise(setImmediate); // This lets an unhandled rejection be noticed.
    const reply = exitReply(process.exitCode);
    const shown = { depth: 4, maxStringLength: MAX_TEXT_LENGTH };
    if (value !== undefined) reply.value = truncate(inspect(value, shown));
    return reply;
  }

  function truncate(text) {
    const excess = text.length - MAX_TEXT_LENGTH;
    const half = MAX_TEXT_LENGTH / 2;
    if (excess <= 0) return text;
    return `${text.slice(0, half)}\n[... ${excess} characters dropped ...]\n${text.slice(-half)}`;
  }

  function failure(name, message, traceback = "", exit_code = 1) {
    const error = { name: String(name), message: truncate(message), traceback: truncate(traceback) };
    return { exit_code, error };
  }

  function exitReply(given) {
    const code = Math.trunc(given ?? 0);
    if (code === 0) return { exit_code: 0 };
    return failure("SystemExit", String(given), "", code & 255 || 1);
  }

  function describe(error) {
    try {
      const text = inspect(error);
      if (!(error instanceof Error || types.isNativeError(error))) {
        return failure("Uncaught", text, `Uncaught ${text}`);
      }
      const name = error.name === "Error" ? error.constructor.name || "Error" : String(error.name);
      const noMemory = error.message === "Array buffer allocation failed";
      return failure(noMemory ? "MemoryError" : name, String(error.message), withSource(text));
    } catch {
      return failure("Uncaught", "The code threw a value that cannot be described.");
    }
  }

  // Shows each line of the code beside its frame. Columns go, since translation moves them.
  function withSource(text) {
    const frame = /^( +)(at .*?)(<cell \d+>):(\d+):\d+(.*)$/gm;
    return text.replace(frame, (_, indent, start, name, line, end) => {
      const source = cells.get(name)?.lines[line - 1]?.trim().slice(0, 200) ?? "";
      return `${indent}${start}${name}:${line}${end}\n${indent}  ${source}`;
    });
  }

  // Every stack, also one that the code prints itself, leaves out our frames and Node's internals.
  Error.stackTraceLimit = 30;
  Error.prepareStackTrace = (error, frames) => {
    const file = (frame) => frame.getFileName() ?? "";
    const kept = frames.filter((f) => file(f) !== __filename && !NODE_INTERNALS.test(file(f)));
    while (kept.length && /^(node:|$)/.test(file(kept.at(-1)))) kept.pop();
    return [Error.prototype.toString.call(error), ...kept].join("\n    at ");
  };

  function finish(call, reply) {
    if (call !== current) return;
    send({ type: "result", ...reply });
    current = null;
    Atomics.store(answered, 0, call.number);
    Atomics.notify(answered, 0);
    call.timers.clear();
    watcher.ref();
  }

  // A call that is cut short takes its timers along, as a script's end would.
  function abandon(call, reply) {
    if (call !== current) return;
    for (const [timer, clear] of call.timers) if (timer.hasRef()) clear(timer);
    finish(call, reply);
  }

  function trackTimer(id, type, trigger, timer) {
    if ((type !== "Timeout" && type !== "Immediate") || isLate()) return;
    const { timers } = current;
    timers.set(timer, type === "Timeout" ? clearTimeout : clearImmediate);
    if (timers.size < current.sweepAt) return;
    for (const old of timers.keys()) if (old._destroyed) timers.delete(old);
    current.sweepAt += 2 * timers.size;
  }

  function run({ number, paths, code }) {
    const call = { number, timers: new Map(), sweepAt: 1000, pauses: 0 };
    current = call;
    paths.forEach(redirect);
    define("stdin", Object.assign(Readable.from([], { objectMode: false }), { fd: 0 }), process);
    process.exitCode = undefined;
    // This lets "beforeExit" fire for an `await` that nothing can settle.
    if (countsPendingWork) watcher.unref();
    callContext.run(call, async () => {
      // With async hooks on, Node aborts if a callback is cut short. These turn that check off.
      hooks.async_hook_fields[hooks.constants.kCheck] = 0;
      hooks.async_hook_fields[hooks.constants.kTotals] = 0;
      try {
        load = moduleHere();
      } catch {} // The working folder has been removed.
      try {
        finish(call, await evaluate(call, code));
      } catch (error) {
        if (error !== STOP) abandon(call, describe(error));
      }
    });
  }

  for (const [index, name] of ["stdout", "stderr"].entries()) define(name, output(index), process);
  console._ignoreErrors = false; // Otherwise a callback for each line piles up in a busy loop.
  muteLateChildren(require("node:child_process").ChildProcess.prototype, "spawn");
  muteLateChildren(require("internal/child_process"), "spawnSync");
  for (const name of Module.builtinModules) {
    if (!/^[a-z]\w*$/.test(name) || name === "module" || name in globalThis) continue;
    const set = (value) => define(name, value);
    Object.defineProperty(globalThis, name, { get: () => require(name), set, configurable: true });
  }

  process.exit = (code = process.exitCode) => {
    if (!isLate()) abandon(current, exitReply(code));
    throw STOP;
  };
  for (const event of ["uncaughtException", "unhandledRejection"]) {
    process.on(event, (error) => {
      const isHandled = process.listenerCount(event) > 1;
      if (error !== STOP && !isHandled && !isLate()) abandon(current, describe(error));
    });
  }
  process.on("beforeExit", () => {
    const message = "The code awaits a promise that nothing is left to settle.";
    if (current) finish(current, failure("UnsettledAwait", message, "", 13));
  });

  createHook({ init: trackTimer }).enable();

  const workerData = { path: requestsPath, answered };
  const watcher = new threads.Worker(__filename, { workerData, stdout: true, stderr: true });
  watcher.on("error", () => process.reallyExit(1));
  watcher.on("message", (request) => {
    if (request.wasCutShort) countsPendingWork = false;
    if (request.type === "ready") send({ type: "ready" });
    else if (request.type === "run") run(request);
    else if (current) abandon(current, failure("Interrupt", ""));
  });
}

if (threads.isMainThread) {
  const [requestsPath, repliesPath] = process.argv.splice(1).slice(1);
  process.execArgv.length = 0;
  serve(requestsPath, repliesPath);
} else watch(threads.workerData);
