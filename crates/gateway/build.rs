//! Installs the console's libraries with npm, for `api/console.rs` to embed. Without npm their files are left empty.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::Command,
};

/// What npm reads, in `console/`.
const INPUTS: [&str; 3] = ["package.json", "package-lock.json", ".npmrc"];
const PACKAGES: [&str; 4] = ["@xterm/xterm", "@xterm/addon-fit", "uplot", "anser"];
const LICENSES: &str = "licenses.txt";
/// Each file's name in the console, and its place in `node_modules`.
const FILES: [(&str, &str); 6] = [
    ("xterm.js", "@xterm/xterm/lib/xterm.mjs"),
    ("xterm.css", "@xterm/xterm/css/xterm.css"),
    ("xterm-fit.js", "@xterm/addon-fit/lib/addon-fit.mjs"),
    ("uplot.js", "uplot/dist/uPlot.esm.js"),
    ("uplot.css", "uplot/dist/uPlot.min.css"),
    ("anser.js", "anser/lib/index.js"),
];

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for input in INPUTS {
        println!("cargo::rerun-if-changed=console/{input}");
        fs::copy(Path::new("console").join(input), out.join(input))?;
    }
    let Err(error) = install(&out) else { return copy_files(&out) };

    // A package must not be made without them.
    let level = if env::var_os("AENV_REQUIRE_CONSOLE_LIBRARIES").is_some() { "error" } else { "warning" };
    println!("cargo::{level}=the web console gets no terminal, plots or colours in logs, because {error}");
    // A file that never exists makes every build try again.
    println!("cargo::rerun-if-changed={}", out.join("absent").display());
    for name in FILES.map(|(name, _)| name).into_iter().chain([LICENSES]) {
        fs::write(out.join(name), "")?;
    }
    Ok(())
}

fn install(out: &Path) -> Result<(), String> {
    let arguments = ["ci", "--ignore-scripts", "--prefer-offline", "--no-audit", "--no-fund", "--loglevel=error"];
    let output = Command::new("npm").args(arguments).current_dir(out).output();
    let output = output.map_err(|error| format!("npm cannot be run ({error}); install npm, and build again"))?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = Vec::from_iter(String::from_utf8_lossy(&output.stderr).lines().map(str::to_owned)).join(" ");
    Err(format!("`npm ci` failed; build again once it works: {complaint}"))
}

fn copy_files(out: &Path) -> io::Result<()> {
    let modules = out.join("node_modules");
    for (name, source) in FILES {
        let mut text = fs::read_to_string(modules.join(source))?;
        // It is published only in CommonJS, which a browser cannot import.
        if name == "anser.js" {
            text = format!("const module = {{}};\n{text}\nexport default module.exports;\n");
        }
        fs::write(out.join(name), text)?;
    }
    let mut licenses = String::new();
    for package in PACKAGES {
        licenses += &format!("{package}\n\n{}\n\n", fs::read_to_string(modules.join(package).join("LICENSE"))?);
    }
    fs::write(out.join(LICENSES), licenses)
}
