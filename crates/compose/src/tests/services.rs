use std::time::Duration;

use aenv_api::service::{MountSource, Restart, Ulimit};

use super::*;
use crate::ImageSource;

#[test]
fn commands_go_over_the_image_as_in_docker() {
    let image = json!({"Entrypoint": ["init"], "Cmd": ["run"]});
    let command =
        |keys| workload_on(&parse(&with_keys(keys))?, image.clone()).map(|mut all| all.services.remove(0).command);
    for (keys, expected) in [
        ("command: null", &["init", "run"][..]),
        ("entrypoint: own", &["own"]),
        ("entrypoint: []", &["run"]),
        ("entrypoint: [''], command: [a b]", &["a b"]),
        (r#"command: 'a #b "c \"d" '''' e\ f $$(g h)'"#, &["init", "a", "#b", "c \"d", "", "e f", "$(g h)"]),
        ("command: a 2>log && b", &["init", "a"]),
    ] {
        assert_eq!(command(keys).unwrap(), expected, "{keys}");
    }
    assert_refused(command("entrypoint: ['']"), "services.web.command: neither");
    assert_refused(command("command: a 'b"), "a closing ' is missing");
    assert!(parse(&with_keys("command: a; b")).unwrap().notices[0].starts_with("services.web.command: no shell"));
}

#[test]
fn settings_go_over_the_image() {
    let image = json!({
        "Cmd": ["run"], "Env": ["A=image", "B=image", "C=image"], "User": "app", "StopSignal": "SIGQUIT",
        "Healthcheck": {"Test": ["CMD", "probe"], "Retries": 7, "Interval": 1_000_000_000},
    });
    let keys = "environment: [A=own, B], healthcheck: {interval: 1m30.5s}, restart: 'on-failure:2'";
    let service = workload_on(&parse(&with_keys(keys)).unwrap(), image).unwrap().services.remove(0);
    let path = aenv_api::agent::process::DEFAULT_PATH;
    assert_eq!(service.defaults.env, variables(&[("A", "own"), ("C", "image"), ("PATH", path)]));
    assert_eq!((service.defaults.user.unwrap(), service.defaults.workdir.unwrap()), ("app".into(), "/".into()));
    assert_eq!((service.stop_signal, service.restart), (Some(3), Restart::OnFailure(Some(2))));
    let check = service.check.unwrap();
    assert_eq!(
        (check.command, check.retries, check.interval),
        (vec!["probe".into()], 7, Duration::from_millis(90_500))
    );
    assert_eq!(web("healthcheck: {test: a b}").check.unwrap().command, ["/bin/sh", "-c", "a b"]);
    assert_eq!(web("healthcheck: {test: a, disable: true}").check, None);
}

#[test]
fn limits_are_read_in_dockers_units() {
    let container = |keys| web(keys).container.unwrap();
    for size in ["mem_limit: 0.5gb", "mem_limit: 512M", "mem_limit: 536870912", "mem_limit: 524288 KiB"] {
        assert_eq!(container(size).memory_limit, Some(512 << 20));
    }
    assert_eq!(container("cpu_quota: 25000, cpu_period: 50000").cpu_quota, Some(50_000));
    let limits = [Ulimit { resource: 7, soft: Some(1), hard: Some(2) }, Ulimit { resource: 3, soft: None, hard: None }];
    assert_eq!(container("ulimits: {stack: -1, nofile: {soft: 1, hard: 2}}").ulimits, limits);
    assert_eq!(container("cap_drop: [ALL], cap_add: [cap_checkpoint_restore, KILL]").capabilities, 1 << 40 | 1 << 5);
    assert_eq!(container("cap_add: [ALL], cap_drop: [CHOWN]").capabilities, (1 << 41) - 2);
    assert_eq!(container("cap_add: [SYS_PTRACE], cap_drop: [MKNOD]").capabilities, 0xa00c_25fb);
    assert!(container("security_opt: ['seccomp:unconfined', 'no-new-privileges:true']").no_new_privileges);
    assert_eq!(parse(&with_keys("")).unwrap().size(), (1, 1024));
    let text = "services: {a: {image: a, deploy: {resources: {limits: {cpus: '2.1', memory: 2g}}}}, b: {image: b}}";
    assert_eq!(parse(text).unwrap().size(), (3, 2560 + 128 + 80));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (keys, path) in [
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "deploy.resources.reservations.devices"),
        ("deploy: {replicas: 2}", "deploy.replicas"),
        ("runtime: nvidia", "runtime"),
        ("platform: linux/arm64", "platform"),
        ("pid: host", "pid"),
        ("ipc: 'service:web'", "ipc"),
        ("devices: ['/dev/fuse:/dev/other']", "devices"),
        ("security_opt: [seccomp=profile.json]", "security_opt"),
        ("sysctls: [vm.swappiness=1]", "sysctls.vm.swappiness"),
        ("sysctls: [net./../vm/swappiness=1]", "sysctls.net./../vm/swappiness"),
        ("network_mode: host, sysctls: {net.core.somaxconn: 1}", "sysctls.net.core.somaxconn"),
        ("mem_limit: 512", "mem_limit"),
        ("shm_size: 1x", "shm_size"),
        ("stop_grace_period: 10", "stop_grace_period"),
        ("healthcheck: {test: [curl, host]}", "healthcheck.test"),
        ("healthcheck: {intervall: 1s}", "healthcheck.intervall"),
        ("build: 'https://example.test/app.git'", "build.context"),
        ("volumes: ['undefined:/data']", "volumes"),
        ("volumes: [/]", "volumes.target"),
        ("depends_on: [web]", "depends_on"),
        ("profiles: {a: b}", "profiles"),
    ] {
        assert_refused(parse(&with_keys(keys)), &format!("services.web.{path}: "));
    }
    let external = "\nvolumes: {data: {external: true}}";
    assert!(parse(&(with_keys("") + external)).is_ok());
    let error = parse(&(with_keys("volumes: ['data:/data']") + external)).unwrap_err().to_string();
    assert!(error.starts_with("volumes.data.external: "), "{error}");
    let waits = "services: {a: {image: a, depends_on: {b: {condition: service_healthy}}}, b: {image: b}}";
    assert_refused(workload_on(&parse(waits).unwrap(), json!({"Cmd": ["run"]})), "`b` has no health check");
}

#[test]
fn mounts_come_parents_first_and_anonymous_volumes_differ() {
    let text = "
volumes: {anonymous-1: }
services:
  a: {image: a, volumes: ['anonymous-1:/data/inner:nocopy', /own], tmpfs: '/run:exec,size=1m'}
  b: {image: b, volumes_from: ['a:ro']}
  c: {image: c}";
    let workload = workload_on(&parse(text).unwrap(), json!({"Cmd": ["run"], "Volumes": {"/data/": {}}})).unwrap();
    let [own, borrowed, third] = [0, 1, 2].map(|index| workload.services[index].container.clone().unwrap().mounts);
    let volume = |number, fill| MountSource::Volume { name: format!("anonymous-{number}"), fill };
    let tmpfs = MountSource::Tmpfs { options: "size=1m".into(), is_executable: true };
    let expected =
        [("/data", volume(2, true)), ("/data/inner", volume(1, false)), ("/own", volume(3, true)), ("/run", tmpfs)];
    assert_eq!(own.iter().map(|mount| (&*mount.target, mount.source.clone())).collect::<Vec<_>>(), expected);
    assert_eq!(borrowed.len(), 3);
    assert!(borrowed.iter().zip(&own).all(|(borrowed, own)| borrowed.read_only && borrowed.source == own.source));
    assert_eq!(third[0].source, volume(4, true));
}

#[test]
fn images_come_from_registries_templates_and_builds() {
    let text = "
services:
  main: {build: ., image: 'tool:latest'}
  same: {image: docker.io/library/tool}
  saved: {image: 'template://base'}
  local: {image: 'host:5000/team/app:v2', x-local: true}
  never: {image: 'app:latest', pull_policy: never}
  pinned: {image: 'app@sha256:00', x-local: true}
  fresh: {image: app, pull_policy: always}";
    let project = parse(text).unwrap();
    for (name, expected) in [
        ("same", ImageSource::SameAs("main".into())),
        ("saved", ImageSource::Template("base".into())),
        ("local", ImageSource::Template("app:v2".into())),
        ("never", ImageSource::Template("app".into())),
        ("pinned", ImageSource::Registry { name: "app@sha256:00".into(), always_pull: false }),
        ("fresh", ImageSource::Registry { name: "app".into(), always_pull: true }),
    ] {
        assert_eq!(project.images[name], expected);
    }
}

#[test]
fn the_default_service_is_marked_named_or_alone() {
    for (services, expected) in [
        ("main: *app, b: {<<: *app, x-default: true}", Some("b")),
        ("default: *app, main: *app", Some("main")),
        ("a: *app, default: *app", Some("default")),
        ("a: *app", Some("a")),
        ("a: *app, b: *app", None),
    ] {
        let project = parse(&format!("x-app: &app {{image: app}}\nservices: {{{services}}}")).unwrap();
        assert_eq!(workload(&project).default_service.as_deref(), expected);
    }
}
