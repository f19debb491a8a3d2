//! Reading a list of images as people save one.

use std::collections::HashMap;

use aenv_api::dataset::{LONGEST_IMAGE, ListedImage};
use anyhow::{Result, bail, ensure};

/// Each line is an image, and may have a template's name after it. A `#` begins a comment. Repeats count once.
pub fn parse(text: &str) -> Result<Vec<ListedImage>> {
    let mut images = Vec::new();
    let mut lines_by_name = HashMap::new();
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let content = line.split('#').next().unwrap_or_default();
        // Lists that were joined have a byte-order mark wherever one of them began.
        let words = content.split(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
        let listed = match Vec::from_iter(words.filter(|word| !word.is_empty()))[..] {
            [] => continue,
            [image] => ListedImage::new(image.to_owned(), None),
            [image, name] => ListedImage::new(image.to_owned(), Some(name.to_owned())),
            _ => bail!("line {number} has more than two words; write IMAGE, or IMAGE NAME, on each line"),
        };
        let name = listed.name.as_ref().unwrap_or(&listed.image);
        ensure!(
            name.len().max(listed.image.len()) <= LONGEST_IMAGE,
            "line {number} is too long; an image's name has at most {LONGEST_IMAGE} bytes"
        );
        let (first, image) = lines_by_name.entry(name.clone()).or_insert_with(|| (number, listed.image.clone()));
        ensure!(*image == listed.image, "lines {first} and {number} give two images the name {name}; change one");
        if *first == number {
            images.push(listed);
        }
    }
    ensure!(!images.is_empty(), "it names no image; write one on each line");
    Ok(images)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let clean = parse("a/b:1\nc@sha256:00 task\n").unwrap();
        let named = ListedImage::new("c@sha256:00".into(), Some("task".into()));
        assert_eq!(clean, [ListedImage::new("a/b:1".into(), None), named]);
        for text in [
            "\u{feff}a/b:1\r\nc@sha256:00 task",
            "a/b:1\rc@sha256:00 task\r",
            "# tasks\n\n  a/b:1\u{a0} # first\n\t\nc@sha256:00\t task#second\n",
            "a/b:1\na/b:1\nc@sha256:00 task\n\u{feff}a/b:1\nc@sha256:00 task\n",
        ] {
            assert_eq!(parse(text).unwrap(), clean, "{text:?}");
        }
    }

    #[test]
    fn any_text_is_refused_or_reads_like_its_clean_copy() {
        let pieces = ["a", "b:1", "é", "\0", " ", "\t", "\u{a0}", "\u{feff}", "#", "\n", "\n", "\r", "\r\n"];
        let mut dice = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..5000 {
            let text = String::from_iter((0..dice.usize(..20)).map(|_| pieces[dice.usize(..pieces.len())]));
            let Ok(images) = parse(&text) else { continue };
            let line = |listed: &ListedImage| format!("{} {}\n", listed.image, listed.name.as_deref().unwrap_or(""));
            assert_eq!(parse(&String::from_iter(images.iter().map(line))).unwrap(), images, "{text:?}");
            accepted += 1;
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn a_wrong_line_is_named() {
        let error = |text: &str| parse(text).unwrap_err().to_string();
        assert!(error("a\r\n\r\nb c d").starts_with("line 3 has more"));
        assert!(error("a x\nb\nc x").starts_with("lines 1 and 3"));
        assert!(error(&format!("a\n{}", "b".repeat(600))).starts_with("line 2 is too long"));
        assert!(error("# nothing\n").contains("no image"));
    }
}
