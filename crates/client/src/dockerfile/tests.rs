//! Dockerfiles and contexts on disk, and the plans and archives that come of them.

use std::fs;

use aenv_api::build::{Stage, StepKind, expand};
use tempfile::TempDir;

use super::*;

/// A context with these files, each of which holds its own name.
fn context(files: &str) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for name in files.split_whitespace() {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name).unwrap();
    }
    directory
}

fn read_in(directory: &TempDir, text: impl AsRef<[u8]>, options: &Options) -> std::result::Result<Recipe, String> {
    fs::write(directory.path().join("Dockerfile"), text).unwrap();
    read(directory.path(), options).map_err(|error| error.to_string())
}

fn recipe(text: impl AsRef<[u8]>) -> Recipe {
    read_in(&context("a"), text, &Options::default()).unwrap()
}

fn arguments(stage: &Stage) -> Vec<Vec<&str>> {
    stage.steps.iter().map(|step| step.args.iter().map(String::as_str).collect()).collect()
}

/// The names of the files and links in the archive of the last step.
fn sent(directory: &TempDir, instructions: &str) -> String {
    let recipe = read_in(directory, format!("FROM x\n{instructions}"), &Options::default()).unwrap();
    let files = &recipe.files[recipe.plan.last.steps.last().unwrap().files_hash.as_ref().unwrap()];
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(files.pack().unwrap()));
    let entries = archive.entries().unwrap().map(|entry| entry.unwrap());
    let names = entries.filter(|entry| !entry.header().entry_type().is_dir()).map(|entry| {
        let mark = if entry.header().entry_type().is_symlink() { "@" } else { "" };
        format!("{}{mark}", entry.path().unwrap().display())
    });
    names.filter(|name| name != "Dockerfile" && !name.ends_with(".dockerignore")).collect::<Vec<_>>().join(" ")
}

#[test]
fn lines_are_joined_however_the_file_was_saved() {
    let text = "# note\n  from x\n\nRUN\ta \\ \n# why\n\n  b # c\nSHELL [\"bash\", \"-c\"]\nrun é \\\\\nRUN [\"d\"]\nRUN [ e ]";
    let wide: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    for bytes in [text.as_bytes(), windows.as_bytes(), text.replace('\n', "\r").as_bytes(), &wide] {
        let stage = recipe(bytes).plan.last;
        let expected: [&[_]; 4] =
            [&["/bin/sh", "-c", "a   b # c"], &["bash", "-c", r"é \\"], &["d"], &["bash", "-c", "[ e ]"]];
        assert_eq!(arguments(&stage), expected);
        assert_eq!(stage.steps[0].label.as_deref(), Some("Dockerfile:4: RUN a b # c"));
    }
}

#[test]
fn variables_are_set_in_both_forms_and_with_either_escape() {
    let values = |text: &str| -> Vec<String> {
        arguments(&recipe(text).plan.last).concat().iter().map(|word| expand(word, &BTreeMap::new()).unwrap()).collect()
    };
    let expected = ["A", "1 2", "B", "3 4", "C", "", "D", "5  6=7"];
    assert_eq!(values("FROM x\nENV A=\"1 2\" B=3\\ 4 \\\n C=\nENV D 5  '6'=7"), expected);
    let text = "# escape=`\nFROM x\nENV A=c:\\d\\ `\n B=\"`\"\\`$x`n\" C=` '\\`'``";
    assert_eq!(values(text), ["A", r"c:\d\", "B", r#""\$x`n"#, "C", r" \``"]);
}

#[test]
fn arguments_reach_a_stage_only_when_it_declares_them() {
    let text =
        "ARG A=1 B=${A}2 C=3\nARG HIDDEN=4\nFROM --platform=$BUILDPLATFORM x:$B\nARG B C=$B UNSET TARGETARCH A=5";
    let given = [("A", "it's"), ("SPARE", ""), ("no_proxy", "*")].map(|(name, value)| (name.into(), value.into()));
    let recipe = read_in(&context(""), text, &Options { arguments: given.into(), ..Options::default() }).unwrap();
    assert_eq!(recipe.plan.last.from_image.as_deref(), Some("x:it's2"));
    let expected =
        [["no_proxy", "'*'"], ["B", r"'it'\''s2'"], ["C", "$B"], ["TARGETARCH", "'amd64'"], ["A", r"'it'\''s'"]];
    assert_eq!(arguments(&recipe.plan.last), expected);
    assert_eq!(recipe.notices, ["Dockerfile has no ARG SPARE, so its value is not used"]);
}

#[test]
fn here_documents_are_scripts_input_or_files() {
    let text = "FROM x\nRUN <<A\n# kept\nb \\\nA\nRUN <<-A\n\t#!/bin/c\n\tA\nRUN cat <<A >f 3<< 'B'\n1\nA\n2\nB\n\
                RUN echo '<<A' $(( 1 << 2 )) <<<A\nCOPY <<A a <<-\"B\" /d/\n$x\nA\n\t$y\nB \n";
    let stage = recipe(text).plan.last;
    let scripts: Vec<_> = stage.steps[..4].iter().map(|step| step.args[2].as_str()).collect();
    let expected =
        ["# kept\nb \\\n", "'/dev/pipes/A'", "cat <<A >f 3<< 'B'\n1\nA\n2\nB", "echo '<<A' $(( 1 << 2 )) <<<A"];
    assert_eq!(scripts, expected);
    assert_eq!(stage.steps[4].args, ["a", "/d/"]);
    let documents = stage.steps.iter().flat_map(|step| &step.documents).map(|it| (&*it.name, &*it.text, it.expand));
    assert_eq!(documents.collect::<Vec<_>>(), [("A", "#!/bin/c\n", false), ("A", "$x\n", true), ("B", "$y\n", false)]);
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "FROM x AS unused\nCOPY missing /\nFROM template://y AS Tools\nSHELL [\"s\"]\nFROM tools AS app\nRUN r\n\
                COPY --from=1 --chown=u:g --chmod=755 --link a b\nCOPY --from=z a b\nCMD c\nFROM w\nRUN --mount=m r";
    let options = Options { target: Some("APP".into()), ..Options::default() };
    let Recipe { plan, files, notices } = read_in(&context(""), text, &options).unwrap();
    let bases: Vec<_> = plan.stages.iter().map(|it| (it.from_template.as_deref(), it.from_image.as_deref())).collect();
    assert_eq!((bases, plan.last.from_stage), (vec![(Some("y"), None), (None, Some("z"))], Some(0)));
    let [run, first, second] = &plan.last.steps[..] else { panic!("{:?}", plan.last.steps) };
    assert_eq!(run.args, ["s", "r"]);
    assert_eq!((first.kind, first.from_stage, second.from_stage), (StepKind::Copy, Some(0), Some(1)));
    assert_eq!((first.chown.as_deref(), first.chmod.as_deref()), (Some("u:g"), Some("755")));
    assert!(files.is_empty());
    assert_eq!(notices, ["Dockerfile:9: CMD has no effect on a sandbox; --start-cmd leaves a program running"]);
}

#[test]
fn refusals_name_their_line() {
    for (text, expected) in [
        ("# nothing", ": there is no FROM"),
        ("# syntax=other/frontend\nFROM x", ":1: the syntax"),
        ("ARG A\nRUN a\nFROM x", ":2: only ARG"),
        ("FROM $NONE", ":1: the image's name is empty"),
        ("FROM --platform=linux/arm64 x", ":1: this use of FROM --platform"),
        ("FROM x y", ":1: write FROM"),
        ("FROM x AS a\nFROM x AS A", ":2: an earlier stage"),
        ("FROM x AS a\nONBUILD RUN b\nFROM a", ":2: ONBUILD is not supported"),
        ("FROM x\nRUN a \\\n b\n&& c", ":4: && is not an instruction"),
        ("FROM x\nRUN", ":2: RUN needs an argument"),
        ("FROM x\nRUN []", ":2: RUN needs a command"),
        ("FROM x\nRUN \0", ":2: this is not UTF-8"),
        ("FROM x\nRUN --mount=type=cache,target=/c a", ":2: this use of RUN --mount"),
        ("FROM x\nRUN cat <<A\n A", ":2: the here-document"),
        ("FROM x\nSHELL bash -c", ":2: write SHELL"),
        ("FROM x\nENV A", ":2: write ENV"),
        ("FROM x\nENV A=1 2", ":2: write ENV"),
        ("FROM x\nENV A=\"1", ":2: a closing \""),
        ("FROM x\nWORKDIR ${A:0:1}", ":2: ${A:0 is not"),
        ("FROM x\nCOPY a", ":2: COPY needs a source"),
        ("FROM x\nCOPY b /", ":2: b is not in the context"),
        ("FROM x\nCOPY --chmod=+x a /", ":2: --chmod=+x"),
        ("FROM x\nCOPY --parents a /", ":2: this use of COPY --parents"),
        ("FROM x AS a\nCOPY --from=a a /", ":2: --from=a must name"),
        ("FROM x\nCOPY b /\nFROM y\nCOPY --from=0 a /", ":2: b is not in"),
        ("FROM x\nARG U=https://example.test/a\nADD $U /", ":3: a URL"),
    ] {
        let error = read_in(&context("a"), text, &Options::default()).err().unwrap_or_default();
        assert!(error.starts_with(&format!("Dockerfile{expected}")), "{text:?} gave {error:?}");
    }
}

#[test]
fn a_step_sends_only_what_it_names() {
    assert_eq!(sent(&context("pages/[id].tsx pages/b.tsx"), "COPY pages/[id].tsx /"), "pages/[id].tsx");
    assert_eq!(sent(&context("a.txt ab.txt é.txt"), "COPY ?.txt /"), "a.txt é.txt");
    let directory = context("a.txt b.md d/c.txt d/e/f {g}");
    assert_eq!(sent(&directory, "COPY *.txt ./d/e/ none* /"), "a.txt d/e/f");
    assert_eq!(sent(&directory, r#"ADD ["/*/?.txt", "../{g}*", "/"]"#), "d/c.txt {g}");
    assert_eq!(sent(&directory, "ARG A=b\nENV B=$A.md\nARG B=a.txt\nCOPY $B /"), "b.md");
    assert_eq!(sent(&directory, "ENV B=$FROM_THE_IMAGE\nCOPY $B /"), "a.txt b.md d/c.txt d/e/f {g}");
}

#[test]
fn dockerignore_follows_dockers_rules() {
    let directory = context("a.log a.md d/b.log d/e/c.log d/e/f");
    for (rules, expected) in [
        ("*.log", "a.md d/b.log d/e/c.log d/e/f"),
        ("**/*.log", "a.md d/e/f"),
        ("**.log", "a.md d/e/f"),
        ("\u{feff}# a.md\r\n  /d/ \r\n\r\n.\r\n", "a.log a.md"),
        ("*/*.log\ne", "a.log a.md d/e/c.log d/e/f"),
        ("d\n! d/e/f", "a.log a.md d/e/f"),
        ("!d/e/f\nd", "a.log a.md"),
        ("*\n!**/c.lo[f-h]\n!./a.md", "a.md d/e/c.log"),
    ] {
        fs::write(directory.path().join(".dockerignore"), rules).unwrap();
        assert_eq!(sent(&directory, "COPY . /"), expected, "{rules}");
    }
    let refusal = |text| read_in(&directory, text, &Options::default()).err().unwrap();
    assert!(refusal("FROM x\nCOPY a.log /").contains("a.log is ignored"));
    fs::write(directory.path().join("Dockerfile.dockerignore"), "d").unwrap();
    assert_eq!(sent(&directory, "COPY . /"), "a.log a.md");
    fs::write(directory.path().join("Dockerfile.dockerignore"), "d\n[").unwrap();
    assert!(refusal("FROM x").contains("dockerignore:2: [ is not a valid pattern"));
}

#[cfg(unix)]
#[test]
fn links_are_followed_when_named_and_never_out_of_the_context() {
    let (directory, outside) = (context("d/a hidden"), context("secret"));
    fs::write(directory.path().join(".dockerignore"), "hidden").unwrap();
    let secret = outside.path().join("secret");
    let climb = format!("../../../../../..{}", secret.display());
    let links = [("in", "/d"), ("out", secret.to_str().unwrap()), ("up", &climb), ("loop", "loop"), ("shy", "hidden")];
    for (name, target) in links {
        std::os::unix::fs::symlink(target, directory.path().join(name)).unwrap();
    }
    assert_eq!(sent(&directory, "COPY . /"), "d/a in@ loop@ out@ shy@ up@");
    assert_eq!(sent(&directory, "COPY in /"), "in/a");
    for name in ["out", "up", "loop", "shy"] {
        assert!(read_in(&directory, format!("FROM x\nCOPY {name} /"), &Options::default()).is_err(), "{name}");
    }
}

#[test]
fn the_hash_follows_contents_and_not_times() {
    let directory = context("a");
    let files = || read_in(&directory, "FROM x\nCOPY a /", &Options::default()).unwrap().files.pop_first().unwrap();
    let (hash, first) = files();
    let path = directory.path().join("a");
    fs::File::options().write(true).open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(files().0, hash);
    fs::write(path, "b").unwrap();
    assert_ne!(files().0, hash);
    assert!(first.pack().unwrap_err().to_string().contains("changed during the build"));
}
