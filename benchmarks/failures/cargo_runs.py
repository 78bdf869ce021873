"""Failing runs of cargo."""

from case import NAMES, Case, each, edited, repeated, text

_CRATES = ("billing", "catalog", "gateway", "search", "storage")
_PACKAGE = '[package]\nname = "@name@"\nversion = "0.3.1"\nedition = "2021"\n'

# Each module compiles with two warnings, and has three tests that pass.
_MODULE = """
    pub mod @name@ {
        use std::fmt::Error;

        pub fn total(values: &[u32], retry_on_error: bool) -> u32 {
            values.iter().sum::<u32>() * @n@
        }

        #[test]
        fn sums_values() { assert_eq!(total(&[1, 2], false), 3 * @n@); }

        #[test]
        fn empty_input_is_not_an_error() { assert_eq!(total(&[], true), 0); }

        #[test]
        #[should_panic]
        fn panics_on_overflow() { total(&[u32::MAX, 1], false); }
    }
    """

_WORKSPACE = {
    "Cargo.toml": '[workspace]\nresolver = "2"\nmembers = ["crates/*"]\n',
    **each("crates/@name@/Cargo.toml", _PACKAGE, _CRATES),
    **each("crates/@name@/src/lib.rs", repeated(_MODULE, NAMES[:8]), _CRATES),
}


def _with_code(crate: str, code: str) -> dict[str, str]:
    place = "pub mod baskets {"
    return edited(_WORKSPACE, f"crates/{crate}/src/lib.rs", place, text(code) + place)


_BORROW = _with_code(
    "gateway",
    """
    pub fn requeue(queue: &mut Vec<String>) {
        for job in queue.iter() {
            if job.starts_with("retry") {
                queue.push(job.clone());
            }
        }
    }
    """,
)

_TEST = _with_code(
    "catalog",
    """
    pub fn parse_price(text: &str) -> Result<u32, std::num::ParseIntError> {
        text.replace('.', "").parse()
    }

    #[test]
    fn parses_a_price_with_thousands() {
        assert_eq!(parse_price("1,299.00").unwrap(), 129_900);
    }
    """,
)

_THREAD = _with_code(
    "search",
    """
    pub fn index_in_background(words: Vec<String>) {
        let shared = std::rc::Rc::new(words);
        let copy = shared.clone();
        std::thread::spawn(move || println!("{}", copy.len()));
    }
    """,
)

_BUILD_SCRIPT = {
    **_WORKSPACE,
    **each(
        "crates/search/schemas/@name@.proto",
        "message @Name@ { int64 id = 1; }\n",
        [name for name in NAMES if name != "refunds"],
    ),
    "crates/search/schemas/index.txt": repeated("@name@\n"),
    "crates/search/build.rs": text("""
        use std::{fs, process};

        fn main() {
            let mut complete = true;
            for name in fs::read_to_string("schemas/index.txt").unwrap().lines() {
                let path = format!("schemas/{name}.proto");
                println!("cargo:rerun-if-changed={path}");
                println!("cargo:rerun-if-env-changed=SCHEMA_{}", name.to_uppercase());
                match fs::read(&path) {
                    Ok(schema) => eprintln!("{path}: {} bytes, 0 errors", schema.len()),
                    Err(error) => {
                        eprintln!("{path}: {error}");
                        complete = false;
                    }
                }
            }
            if !complete {
                process::exit(1);
            }
        }
        """),
}

_PROGRAM = {
    **_WORKSPACE,
    "crates/importer/Cargo.toml": text(_PACKAGE, "importer")
    + '[dependencies]\nbilling = { path = "../billing" }\n',
    "rows.csv": "".join(
        f"{row},widget\n" if row == 61 else f"{row},widget,{row * 7 % 40}\n" for row in range(160)
    ),
    "crates/importer/src/main.rs": text("""
        use std::{fs, thread};

        fn import(batch: usize, rows: Vec<String>) {
            for row in rows {
                let fields: Vec<&str> = row.split(',').collect();
                let total = billing::baskets::total(&[fields[2].parse().unwrap()], false);
                eprintln!("[INFO importer] batch={batch} row={} total={total} errors=0", fields[0]);
            }
        }

        fn main() -> Result<(), String> {
            let file = fs::read_to_string("rows.csv").unwrap();
            let rows: Vec<String> = file.lines().map(String::from).collect();
            let mut lost = 0;
            for (batch, rows) in rows.chunks(20).map(<[String]>::to_vec).enumerate() {
                lost += thread::spawn(move || import(batch, rows)).join().is_err() as u32;
            }
            if lost > 0 { Err(format!("{lost} of 8 batches did not finish")) } else { Ok(()) }
        }
        """),
}

CASES = (
    Case(
        "borrow",
        _BORROW,
        "cargo build --offline --workspace --keep-going",
        "cannot borrow `*queue` as mutable",
    ),
    Case(
        "test",
        _TEST,
        "cargo test --offline --workspace --lib --no-fail-fast",
        "ParseIntError { kind: InvalidDigit }",
    ),
    Case(
        "build-script",
        _BUILD_SCRIPT,
        "cargo build --offline --workspace --keep-going",
        "schemas/refunds.proto: No such file or directory",
    ),
    Case(
        "panic",
        _PROGRAM,
        "RUST_BACKTRACE=1 cargo run --offline -p importer",
        "index out of bounds: the len is 2 but the index is 2",
    ),
    Case(
        "trait-bound",
        _THREAD,
        "cargo check --offline --workspace --verbose",
        "error[E0277]: `Rc<Vec<String>>` cannot be sent between threads safely",
    ),
)
