//! The accounts that E2B's builds add. The files are edited from here, since an image may have no `useradd`.

use super::rewrite::pack;
use crate::{
    error::{Error, Result},
    template::guest::{Guest, ROOT, shell},
};

pub const DEFAULT_USER: &str = "user";
const FIRST_ID: u32 = 1000;

/// Adds the default account, and the places where it may install things.
pub async fn provision(guest: &Guest) -> Result<()> {
    add(guest, DEFAULT_USER).await?;
    guest.unpack("/", Some(ROOT), pack([("code/", 0o777, &[][..]), ("usr/local/", 0o777, &[])])?.into()).await?;
    // An image that lacks these programs has no use for the rights either.
    let _ = guest.execute(shell("/bin/sh", "chmod -R a+rwX /usr/local"), ROOT, &|_| {}).await;
    Ok(())
}

/// Lets an account use `sudo`, having added it with a group and a home if it was missing.
pub async fn add(guest: &Guest, name: &str) -> Result<()> {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
    if name.len() > 32 || name.starts_with(['-', '.']) || !name.chars().all(is_allowed) {
        return Err(Error::invalid(format!("{name:?} cannot name a user; use up to 32 letters, digits and `_.-`")));
    }
    let mut users = Table::read(guest, "/etc/passwd", "root:*:0:0:root:/root:/bin/sh").await?;
    let mut groups = Table::read(guest, "/etc/group", "root:*:0:").await?;
    let is_new = users.id(name).is_none();
    if !is_new && name != DEFAULT_USER {
        return Ok(());
    }
    // sudo passes over a file with a dot in its name.
    let (rule_path, rule) =
        (format!("sudoers.d/{}", name.replace('.', "_")), format!("\"{name}\" ALL=(ALL:ALL) NOPASSWD: ALL\n"));
    let mut files = Vec::new();
    if guest.stat(&format!("/etc/{rule_path}"), ROOT).await?.is_none() {
        files.push((rule_path.as_str(), 0o440, rule.as_bytes()));
    }
    if is_new {
        let taken: std::collections::HashSet<_> = users.rows().chain(groups.rows()).map(|(_, id)| id).collect();
        let id = (FIRST_ID..).find(|id| !taken.contains(id)).unwrap_or(FIRST_ID);
        let group = groups.id(name).unwrap_or_else(|| {
            groups.add(&format!("{name}:*:{id}:"));
            id
        });
        let shell = if guest.stat("/bin/bash", ROOT).await?.is_some() { "/bin/bash" } else { "/bin/sh" };
        // With a star for a password, nothing looks for an entry in /etc/shadow.
        users.add(&format!("{name}:*:{id}:{group}::/home/{name}:{shell}"));
        files.extend([("passwd", 0o644, &users.0[..]), ("group", 0o644, &groups.0[..])]);
    }
    guest.unpack("/etc", Some(ROOT), pack(files)?.into()).await?;
    if is_new {
        guest.make_directory("/home", ROOT).await?;
        guest.unpack("/home", Some(name), pack([(format!("{name}/").as_str(), 0o755, &[][..])])?.into()).await?;
        if guest.stat("/etc/skel/.", ROOT).await?.is_some() {
            guest.unpack(&format!("/home/{name}"), Some(name), guest.pack("/etc/skel", Some(".")).await?).await?;
        }
    }
    Ok(())
}

/// The contents of `/etc/passwd` or `/etc/group`.
struct Table(Vec<u8>);

impl Table {
    async fn read(guest: &Guest, path: &str, root: &str) -> Result<Self> {
        let mut table = Self(guest.read(path).await?.unwrap_or_default());
        if table.id(ROOT).is_none() {
            table.add(root);
        }
        Ok(table)
    }

    fn rows(&self) -> impl Iterator<Item = (&[u8], u32)> {
        self.0.split(|byte| *byte == b'\n').filter_map(|line| {
            let mut fields = line.split(|byte| *byte == b':');
            Some((fields.next()?, str::from_utf8(fields.nth(1)?).ok()?.parse().ok()?))
        })
    }

    fn id(&self, name: &str) -> Option<u32> {
        self.rows().find(|(found, _)| *found == name.as_bytes()).map(|(_, id)| id)
    }

    fn add(&mut self, line: &str) {
        let separator = if self.0.is_empty() || self.0.ends_with(b"\n") { "" } else { "\n" };
        self.0.extend(format!("{separator}{line}\n").bytes());
    }
}
