# The driver for R; messages.py describes the protocol.
# It is one expression, so that stdin() finds nothing left in this file, and it looks names up in
# base alone, so that the code may define or remove whatever it likes.
local(envir = new.env(parent = baseenv()), {
  pipes <- commandArgs(trailingOnly = TRUE)
  pid <- Sys.getpid()
  max_text_length <- 2^21
  max_display_bytes <- 2^23
  max_frames <- 20
  cells <- 0
  devices <- 0
  pauses <- 0

  # The pipes are opened for each message, since the code may call closeAllConnections().
  receive <- function() {
    pipe <- file(pipes[1], "rb", raw = TRUE)
    on.exit(close(pipe))
    header <- strsplit(readLines(pipe, 1), " ", fixed = TRUE)[[1]]
    code <- rawToChar(readBin(pipe, "raw", as.numeric(header[4])))
    list(stdout = header[2], stderr = header[3], code = code)
  }

  send <- function(message) {
    if (Sys.getpid() != pid) real_quit("no")  # A forked copy has reached the code's end.
    pipe <- file(pipes[2], "wb", raw = TRUE)
    on.exit(close(pipe))
    writeLines(json(message), pipe, useBytes = TRUE)
  }

  json <- function(x) {
    if (is.list(x)) {
      x <- x[lengths(x) > 0]
      fields <- sprintf('"%s":%s', names(x), vapply(x, json, ""))
      return(paste0("{", paste(fields, collapse = ","), "}"))
    }
    if (is.integer(x)) return(sprintf("%d", x))
    x <- gsub('"', '\\"', gsub("\\", "\\\\", x, fixed = TRUE), fixed = TRUE)
    for (n in 1:31) x <- gsub(intToUtf8(n), sprintf("\\u%04x", n), x, fixed = TRUE)
    paste0('"', x, '"')
  }

  truncate_text <- function(lines) {
    text <- paste(iconv(enc2utf8(as.character(lines)), "UTF-8", "UTF-8", "byte"), collapse = "\n")
    size <- nchar(text)
    if (size <= max_text_length) return(text)
    sprintf(
      "%s\n[... %.0f characters dropped ...]\n%s", substr(text, 1, max_text_length / 2),
      size - max_text_length, substr(text, size - max_text_length / 2 + 1, size)
    )
  }

  base64 <- function(bytes) {
    padding <- -length(bytes) %% 3
    groups <- colSums(matrix(c(as.integer(bytes), integer(padding)), 3) * c(65536, 256, 1))
    digits <- rep(groups, each = 4) %/% 64^(3:0) %% 64
    text <- charToRaw(paste(c(LETTERS, letters, 0:9, "+", "/"), collapse = ""))[digits + 1]
    text[length(text) + 1 - seq_len(padding)] <- charToRaw("=")
    rawToChar(text)
  }

  # sink() would miss child processes and compiled code, and R has no dup2. But a file that is
  # opened takes the lowest free descriptor, and creat() is an open() that .C can call.
  libc <- grep("/libc[.-][^/]*$", readLines("/proc/self/maps"), value = TRUE)[1]
  creat <- getNativeSymbolInfo("creat", dyn.load(sub("^[^/]*", "", libc)))
  close_descriptor <- parallel:::closeFD
  redirect <- function(descriptor, path) {
    close_descriptor(descriptor)
    .C(creat, c(charToRaw(path), as.raw(0)), 0L)
  }

  # Two pipes keep no order between them, so each gets a moment to be read.
  to_stderr <- function(text) {
    pause <- function() {
      pauses <<- pauses + 1
      if (pauses <= 200) Sys.sleep(0.001)
    }
    pause()
    cat(text, file = stderr(), sep = "")
    pause()
  }

  replace_in_base <- function(name, value) {
    unlockBinding(name, baseenv())
    assign(name, value, baseenv())
    lockBinding(name, baseenv())
  }

  real_quit <- quit
  end_call <- function(save = "default", status = 0, runLast = TRUE) {
    if (Sys.getpid() != pid) real_quit("no", status, FALSE)
    invokeRestart("end_call", status)
  }
  replace_in_base("quit", end_call)
  replace_in_base("q", end_call)
  replace_in_base("commandArgs", function(trailingOnly = FALSE) "R"[!trailingOnly])

  plot_folder <- function() file.path(tempdir(check = TRUE), "displays")

  open_device <- function(width = 8, height = 6, ...) {
    dir.create(plot_folder(), showWarnings = FALSE)
    devices <<- devices + 1
    pages <- sprintf("%s/%06.0f-%%06d.png", plot_folder(), devices)
    symbols <- grDevices::cairoSymbolFont("sans", usePUA = FALSE)
    grDevices::png(pages, width, height, "in", res = 100, type = "cairo", symbolfamily = symbols)
  }

  # A device that the code opened on a file of its own stays open.
  finish_plots <- function(wanted) {
    for (number in grDevices::dev.list()) {
      path <- attr(get(".Devices", baseenv())[[number]], "filepath")
      if (identical(dirname(c(path, "")[1]), plot_folder())) grDevices::dev.off(number)
    }
    on.exit(unlink(plot_folder(), recursive = TRUE))
    for (page in list.files(plot_folder(), full.names = TRUE)[wanted]) {
      size <- file.size(page)
      if (isTRUE(size > max_display_bytes)) {
        to_stderr(sprintf("[image/png of %.0f bytes is too large to display]\n", size))
      } else if (isTRUE(size > 0)) {
        encoded <- base64(readBin(page, "raw", size))
        send(list(type = "display", mime = "image/png", base64 = encoded))
      }
    }
  }

  # The code's own frames start after this call, which is also what a top-level stop() blames.
  entry <- quote(eval(.expression, globalenv()))
  at_top_level <- function(.expression) withVisible(eval(.expression, globalenv()))

  # As at the prompt: methods are found in the global environment, but print itself is base's.
  auto_print <- function(x) {
    printer <- if (isS4(x)) methods::show else print
    eval(quote(print(x)), list(print = printer, x = x), globalenv())
  }

  printed <- function(x) {
    buffer <- rawConnection(raw(), "w")
    sink(buffer)
    on.exit({ sink(); close(buffer) })
    auto_print(x)
    bytes <- rawConnectionValue(buffer)
    if (length(bytes)) sub("\n$", "", truncate_text(rawToChar(bytes)))
  }

  one_line <- function(call) {
    if (is.call(call)) attr(call, "srcref") <- NULL
    lines <- deparse(call, width.cutoff = 100, nlines = 2)
    paste0(strtrim(trimws(lines[1], "right"), 200), if (length(lines) > 1) " ...")
  }

  headline <- function(kind, condition) {
    call <- conditionCall(condition)
    is_ours <- is.null(call) || one_line(call) == one_line(entry)
    paste0(kind, if (!is_ours) paste0(" in ", one_line(call)), ": ", conditionMessage(condition))
  }

  place <- function(srcref) {
    if (is.null(srcref)) return("")
    sprintf("%s, line %d: ", attr(srcref, "srcfile")$filename, srcref[1])
  }

  frames <- function(calls, statement) {
    if (is.null(statement)) return(NULL)
    begins <- function(call) identical(call, entry) || identical(call, quote(print(x)))
    ours <- Position(begins, calls, nomatch = length(calls))
    calls <- calls[-seq_len(ours)]
    is_internal <- function(call) {
      is.function(call[[1]]) || identical(call, entry) ||
        as.character(call[[1]])[1] %in% c(".handleSimpleError", "h")
    }
    while (length(calls) && is_internal(calls[[length(calls)]])) calls <- calls[-length(calls)]
    calls <- Filter(function(call) !identical(call, entry), calls)
    first <- paste0(place(statement$srcref), strtrim(as.character(statement$srcref)[1], 200))
    lines <- vapply(calls, function(call) paste0(place(attr(call, "srcref")), one_line(call)), "")
    whole <- one_line(statement$expression)
    if (length(calls) && endsWith(whole, one_line(calls[[1]]))) lines <- lines[-1]
    excess <- length(lines) - max_frames
    if (excess > 0) {
      half <- seq_len(max_frames / 2)
      lines <- c(lines[half], sprintf("[... %d calls ...]", excess), rev(rev(lines)[half]))
    }
    c("Traceback (most recent call last):", paste0("  ", c(first, lines)))
  }

  failure <- function(name, message, traceback, status = 1L) {
    error <- list(name = name, message = truncate_text(message), traceback = truncate_text(traceback))
    list(exit_code = status, error = error)
  }

  exit_reply <- function(status) {
    status <- suppressWarnings(as.integer(status)[1])
    if (is.na(status) || status == 0) return(list(exit_code = 0L))
    failure("SystemExit", status, NULL, max(status %% 256L, 1L))
  }

  on_warning <- function(condition) {
    level <- getOption("warn", 0)
    if (level < 2 && !is.null(findRestart("muffleWarning"))) {
      if (level >= 0) to_stderr(c(headline("Warning", condition), "\n"))
      invokeRestart("muffleWarning")
    }
  }

  on_message <- function(condition) {
    if (!is.null(findRestart("muffleMessage"))) {
      to_stderr(conditionMessage(condition))
      invokeRestart("muffleMessage")
    }
  }

  evaluate <- function(code) {
    statement <- calls <- NULL
    run <- function() {
      cells <<- cells + 1
      source <- srcfilecopy(sprintf("<cell %.0f>", cells), code)
      expressions <- parse(text = code, srcfile = source, keep.source = TRUE, encoding = "UTF-8")
      value <- NULL
      for (n in seq_along(expressions)) {
        statement <<- list(expression = expressions[[n]], srcref = attr(expressions, "srcref")[[n]])
        result <- at_top_level(expressions[[n]])
        replace_in_base(".Last.value", result$value)
        if (!result$visible) next
        is_value <- n == length(expressions) && sink.number() == 0
        if (is_value) value <- printed(result$value) else auto_print(result$value)
      }
      list(exit_code = 0L, value = value)
    }
    on_error <- function(error) {
      message <- paste(conditionMessage(error), collapse = "\n")
      if (is.null(statement)) return(failure("SyntaxError", message, paste("Error:", message)))
      no_memory <- grepl("^(cannot allocate|vector memory)", message, useBytes = TRUE)
      name <- if (no_memory) "MemoryError" else class(error)[1]
      failure(name, message, c(frames(calls, statement), headline("Error", error)))
    }
    keep_calls <- function(condition) calls <<- sys.calls()
    withRestarts(
      tryCatch(
        withCallingHandlers(
          allowInterrupts(run()),
          error = keep_calls, interrupt = keep_calls, warning = on_warning, message = on_message
        ),
        error = on_error,
        interrupt = function(...) failure("Interrupt", "", frames(calls, statement))
      ),
      end_call = exit_reply,
      abort = function() list(exit_code = 1L)
    )
  }

  serve <- function(request) {
    # An interrupt that came too late for the last call is still pending.
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity)
    redirect(1L, request$stdout)
    redirect(2L, request$stderr)
    pauses <<- 0
    reply <- tryCatch(evaluate(request$code), error = function(error) {
      failure("Error", "The code failed with an error that cannot be described.", NULL)
    })
    for (n in seq_len(sink.number())) sink()
    sink(type = "message")
    try(finish_plots(wanted = !identical(reply$error$name, "Interrupt")))
    reply
  }

  options(device = open_device, keep.source = TRUE, warn = 1, width = 200)
  suspendInterrupts({
    send(list(type = "ready"))
    repeat {
      request <- receive()
      reply <- serve(request)
      send(c(list(type = "result"), reply))
    }
  })
})
