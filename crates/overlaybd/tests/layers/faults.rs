//! A disk under kills, a full filesystem and other threads.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use aenv_overlaybd::{Disk, Error, LayerWriter};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::UnshareFlags;
use uuid::Uuid;

use crate::support::*;

const SIZE: u64 = 256 << 10;

/// The offset and bytes of the victim's write of this number.
fn victim_write(number: usize) -> (usize, Vec<u8>) {
    (number * 7919 % 240 * 1024, vec![(number % 255) as u8 + 1; 1000 + number % 5 * 2048])
}

#[test]
fn a_killed_process_loses_no_write_that_returned() {
    const HOME: &str = "AENV_TEST_VICTIM_HOME";
    if let Some(home) = env::var_os(HOME) {
        let path = |name: &str| Path::new(&home).join(name);
        let disk = Disk::create(Vec::new(), SIZE, &path("data"), &path("journal")).unwrap();
        for number in 0..3000 {
            let (offset, bytes) = victim_write(number);
            disk.write_at(&bytes, offset as u64).unwrap();
            io::stderr().write_all(b"written\n").unwrap();
            if number % 3 == 2 {
                disk.seal(Uuid::nil(), &path(&(number / 3).to_string())).unwrap();
            }
        }
        return;
    }
    for wait_for in 1..40 {
        let home = Home::new();
        let mut victim = Command::new(env::current_exe().unwrap())
            .args(["--exact", "faults::a_killed_process_loses_no_write_that_returned"])
            .env(HOME, home.0.path())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(victim.stderr.take().unwrap()).lines();
        assert_eq!(lines.by_ref().take(wait_for).count(), wait_for);
        victim.kill().unwrap();
        victim.wait().unwrap();
        let returned = wait_for + lines.count();

        let sealed = (0..).map(|number: u32| home.path(&number.to_string())).take_while(|path| path.exists());
        let mut found = read_disk(&home.recover(&sealed.map(|path| open_file(&path)).collect::<Vec<_>>(), SIZE));
        let mut model = vec![0; SIZE as usize];
        for (offset, bytes) in (0..returned).map(victim_write) {
            model[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        // Each byte of the write that was under way may be old or new.
        let (offset, bytes) = victim_write(returned);
        (offset..offset + bytes.len())
            .for_each(|at| found[at] = if found[at] == bytes[0] { model[at] } else { found[at] });
        assert!(found == model, "after {returned} writes");
    }
}

#[test]
fn every_state_that_sealing_passes_through_recovers() {
    let home = Home::new();
    let disk = home.create(&[], SIZE);
    disk.write_at(&noise(1, 10_000), 100).unwrap();
    let model = read_disk(&disk);
    let contents = |name| fs::read(home.path(name)).unwrap();
    let (data, journal) = (contents("data"), contents("journal"));
    disk.seal(Uuid::nil(), &home.path("sealed")).unwrap();
    let (sealed, next_data, next_journal) = (contents("sealed"), contents("data"), contents("journal"));
    let torn_journal = [&journal[..], &[0xff; 7]].concat();

    type State<'a> = (bool, Option<&'a [u8]>, Option<&'a [u8]>);
    let states: [State; 9] = [
        (false, Some(&data), Some(&torn_journal)),
        (false, Some(&sealed[..data.len() + 100]), Some(&journal)),
        (false, Some(&sealed), Some(&journal)),
        (true, None, Some(&journal)),
        (true, None, None),
        (true, None, Some(&[])),
        (true, Some(&[]), Some(&next_journal)),
        (true, Some(&next_data), Some(&journal)),
        (true, Some(&next_data), Some(&next_journal)),
    ];
    for (number, (renamed, data, journal)) in states.into_iter().enumerate() {
        let home = Home::new();
        for (name, bytes) in [("data", data), ("journal", journal)] {
            bytes.into_iter().for_each(|bytes| fs::write(home.path(name), bytes).unwrap());
        }
        let mut layers = Vec::from_iter(renamed.then(|| open(sealed.clone())));
        home.recover(&layers, SIZE).write_at(b"more", 50_000).unwrap();
        assert!(home.recover(&layers, SIZE).seal(Uuid::nil(), &home.path("sealed")).unwrap());
        check_format(&fs::read(home.path("sealed")).unwrap());
        layers.push(open_file(&home.path("sealed")));
        assert!(read_stack(&layers) == [&model[..50_000], b"more", &model[50_004..]].concat(), "state {number}");
    }

    fs::write(home.path("data"), &data).unwrap();
    let mismatched = Disk::recover(Vec::new(), SIZE, &home.path("data"), &home.path("journal"));
    assert!(matches!(mismatched, Err(Error::Damaged(_))), "data is never dropped in silence");
}

#[test]
fn a_failed_seal_changes_nothing() {
    let home = Home::new();
    let disk = home.create(&[], SIZE);
    disk.write_at(b"before", 0).unwrap();
    assert_eq!(disk.seal(Uuid::nil(), &home.path("missing/sealed")).unwrap_err().kind(), ErrorKind::NotFound);
    disk.write_at(b"after", 9000).unwrap();
    let model = read_disk(&disk);
    assert!(model.starts_with(b"before") && read_disk(&home.recover(&[], SIZE)) == model);
    assert!(disk.seal(Uuid::nil(), &home.path("sealed")).unwrap());
    assert!(read_stack(&[open_file(&home.path("sealed"))]) == model);
}

#[test]
fn a_full_filesystem_fails_only_the_request() {
    // SAFETY: only mounts and the working directory stop being shared with other threads, not file descriptors.
    if let Err(error) = unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) } {
        return eprintln!("skipped: mounting a small filesystem needs root ({error})");
    }
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    let home = Home::new();
    mount::mount("tmpfs", home.0.path(), "tmpfs", MountFlags::empty(), c"size=128k").unwrap();
    let full = |result: io::Result<()>| assert_eq!(result.unwrap_err().kind(), ErrorKind::StorageFull);
    let fill = || full(fs::write(home.path("ballast"), [1; 128 << 10]));
    // Removing it would free nothing while another test's child, between its fork and its exec, has it open.
    let free = || fs::write(home.path("ballast"), []).unwrap();

    let mut writer = LayerWriter::create(File::create(home.path("ballast")).unwrap(), Uuid::nil(), 4 << 20).unwrap();
    full(writer.write(0, &vec![1; 4 << 20]));
    writer.finish().unwrap_err();
    free();

    let disk = home.create(&[], SIZE);
    full(disk.write_at(&[1; SIZE as usize], 0));
    disk.write_at(&[2; 8192], 0).unwrap();
    fill();
    full(disk.write_at(&[3; 4096], 8192));
    full(disk.seal(Uuid::nil(), &home.path("first")).map(drop));
    full(Disk::create(Vec::new(), SIZE, &home.path("other"), &home.path("log")).map(drop).map_err(Into::into));
    assert!(!home.path("log").exists());
    disk.write_at(&[4; 4096], 0).unwrap();

    // Room for the index and trailer, but not for the next layer's files.
    let ballast = File::options().write(true).open(home.path("ballast")).unwrap();
    ballast.set_len(ballast.metadata().unwrap().len() - 8192).unwrap();
    drop(ballast);
    fs::hard_link(home.path("journal"), home.path("kept")).unwrap();
    assert!(disk.seal(Uuid::nil(), &home.path("first")).unwrap());
    full(disk.write_at(&[5; 4096], 8192));
    free();
    disk.write_at(&[6; 4096], 8192).unwrap();

    let model = [&[4; 4096][..], &[2; 4096], &[6; 4096], &[0; SIZE as usize - 12288]].concat();
    assert!(read_disk(&disk) == model);
    assert!(read_disk(&home.recover(&[open_file(&home.path("first"))], SIZE)) == model);
    mount::unmount(home.0.path(), UnmountFlags::DETACH).unwrap();
}

#[test]
fn threads_read_their_own_writes_while_another_seals() {
    let home = Home::new();
    let disk = home.create(&[], SIZE);
    let done = AtomicBool::new(false);
    let layers = thread::scope(|scope| {
        let sealer = scope.spawn(|| {
            let mut layers = Vec::new();
            loop {
                let last = done.load(Ordering::Acquire) || layers.len() == 200;
                let path = home.path(&layers.len().to_string());
                layers.extend(disk.seal(Uuid::nil(), &path).unwrap().then(|| open_file(&path)));
                if last {
                    return layers;
                }
            }
        });
        // The threads' slots share sectors, so a lost update to a sector would show.
        let writers = [0, 1, 2].map(|thread| {
            let disk = &disk;
            scope.spawn(move || {
                for round in 0..400 {
                    let (offset, bytes) = ((round % 20 * 3 + thread) * 700, noise(round * 3 + thread, 700));
                    disk.write_at(&bytes, offset).unwrap();
                    let mut found = [0; 700];
                    disk.read_at(&mut found, offset).unwrap();
                    assert!(found[..] == bytes);
                }
            })
        });
        let results = writers.map(|writer| writer.join());
        done.store(true, Ordering::Release);
        results.into_iter().for_each(Result::unwrap);
        sealer.join().unwrap()
    });
    let model: Vec<u8> = (380 * 3..400 * 3).flat_map(|seed| noise(seed, 700)).collect();
    assert!(read_disk(&disk).starts_with(&model) && read_disk(&home.recover(&layers, SIZE)).starts_with(&model));
}
