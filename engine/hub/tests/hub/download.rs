//! `hf:` models.

use crate::checkpoint::Checkpoint;
use crate::server::{COMMIT, Fault, Server};
use crate::{assert_refused, sha256};
use std::fs;
use std::path::PathBuf;
use strata_gguf::{Gguf, WeightType};
use strata_hub::Hub;
use tempfile::tempdir;

const MODEL: &str = "hf:owner/repo";

fn content(name: &str) -> Vec<u8> {
    name.bytes().cycle().take(5000).collect()
}

fn serve(names: &[&str]) -> Server {
    Server::start(names.iter().map(|name| (name.to_string(), content(name))).collect())
}

fn root(hub: &Hub) -> PathBuf {
    hub.hf_cache.join("models--owner--repo")
}

fn starts(server: &Server) -> Vec<usize> {
    server.state().fetched.drain(..).map(|(_, start)| start).collect()
}

#[test]
fn a_label_fetches_its_shards_into_the_usual_layout() {
    let shards = ["Q8 0/m-Q8_0-00001-of-00002.gguf", "Q8 0/m-Q8_0-00002-of-00002.gguf"];
    let (dir, server) =
        (tempdir().unwrap(), serve(&["A.md", shards[0], shards[1], "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf"]));
    let hub = server.hub(dir.path());
    let snapshot = root(&hub).join("snapshots").join(COMMIT);
    for _ in 0..2 {
        assert_eq!(hub.resolve("hf:owner/repo:q8_0").unwrap(), snapshot.join(shards[0]));
    }
    assert_eq!(server.state().fetched, shards.map(|name| (name.into(), 0)));
    assert_eq!(fs::read(snapshot.join(shards[1])).unwrap(), content(shards[1]));
    assert_eq!(fs::read_to_string(root(&hub).join("refs/main")).unwrap(), COMMIT);
    #[cfg(unix)]
    assert!(snapshot.join(shards[1]).read_link().unwrap().ends_with(format!("blobs/{}", sha256(&content(shards[1])))));

    assert_eq!(hub.resolve(MODEL).unwrap(), snapshot.join("m-Q4_K_M.gguf"));
    assert_eq!(hub.resolve(&strata_hub::mmproj(MODEL)).unwrap(), snapshot.join("mmproj-Q8_0.gguf"));
    assert_refused(hub.resolve(&strata_hub::mmproj("hf:owner/repo:f16")), "mmproj-Q8_0.gguf");
    assert_refused(hub.resolve("hf:owner/repo:q2_k"), "m-Q4_K_M.gguf");
}

#[test]
fn a_broken_download_resumes() {
    let (dir, server) = (tempdir().unwrap(), serve(&["m.gguf"]));
    let hub = server.hub(dir.path());
    server.state().faults = [Fault::CutAfter(1000), Fault::CutAfter(500), Fault::Status(403)].into();
    assert!(hub.resolve(MODEL).is_err());
    assert!(!root(&hub).join("snapshots").exists());
    assert_eq!(fs::read(hub.resolve(MODEL).unwrap()).unwrap(), content("m.gguf"));
    assert_eq!(starts(&server), [0, 1000, 1500, 1500]);
}

#[test]
fn a_large_file_comes_in_ranges() {
    let (dir, bytes) = (tempdir().unwrap(), content("m.gguf").repeat(54_000));
    let server = Server::start([("m.gguf".into(), bytes.clone())].into());
    assert!(fs::read(server.hub(dir.path()).resolve(MODEL).unwrap()).unwrap() == bytes);
    assert_eq!(starts(&server), [0, 256 << 20]);
}

#[test]
fn a_server_may_ignore_the_range() {
    let (dir, server) = (tempdir().unwrap(), serve(&["m.gguf"]));
    server.state().faults = [Fault::CutAfter(1000), Fault::IgnoreRange].into();
    assert_eq!(fs::read(server.hub(dir.path()).resolve(MODEL).unwrap()).unwrap(), content("m.gguf"));
    assert_eq!(starts(&server), [0, 1000]);
}

#[test]
fn a_failing_server_is_not_bad_input() {
    let (dir, server) = (tempdir().unwrap(), serve(&["m.gguf"]));
    server.state().faults = [503; 3].map(Fault::Status).into();
    let error = server.hub(dir.path()).resolve(MODEL).unwrap_err();
    assert!(!error.is_bad_input() && error.to_string().contains("503"), "{error}");
}

#[test]
fn damaged_bytes_are_never_kept() {
    let (dir, server) = (tempdir().unwrap(), serve(&["m.gguf"]));
    let hub = server.hub(dir.path());
    let blobs = root(&hub).join("blobs");
    server.state().faults = [Fault::FlipLastByte].into();
    assert!(hub.resolve(MODEL).unwrap_err().to_string().contains("checksum"));
    assert_eq!(fs::read_dir(&blobs).unwrap().count(), 0);

    fs::write(blobs.join(format!("{}.incomplete", sha256(&content("m.gguf")))), "damaged").unwrap();
    assert_eq!(fs::read(hub.resolve(MODEL).unwrap()).unwrap(), content("m.gguf"));
    assert_eq!(starts(&server), [0, 7, 0]);
}

#[test]
fn concurrent_requests_download_once() {
    let (dir, server) = (tempdir().unwrap(), serve(&["m.gguf"]));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                assert_eq!(fs::read(server.hub(dir.path()).resolve(MODEL).unwrap()).unwrap(), content("m.gguf"))
            });
        }
    });
    assert_eq!(starts(&server), [0]);
}

#[test]
fn the_cache_serves_when_the_server_cannot() {
    let (dir, server) = (tempdir().unwrap(), serve(&["a/m-Q8_0.gguf", "m-F16.gguf"]));
    let mut hub = server.hub(dir.path());
    let path = hub.resolve("hf:owner/repo:q8_0").unwrap();
    server.state().is_down = true;
    assert_eq!(hub.resolve("hf:owner/repo:q8_0").unwrap(), path);
    assert!(!hub.resolve("hf:owner/repo:f16").unwrap_err().is_bad_input());
    hub.offline = true;
    assert_eq!(hub.resolve(&format!("hf:owner/repo@{COMMIT}:q8_0")).unwrap(), path);
    assert_refused(hub.resolve("hf:owner/repo:f16"), "HF_HUB_OFFLINE");
}

#[test]
fn a_private_repository_needs_its_token() {
    let (dir, server) = (tempdir().unwrap(), serve(&["m.gguf"]));
    let mut hub = server.hub(dir.path());
    assert_refused(hub.resolve("hf:owner/other"), "check the name");
    server.state().token = Some("secret");
    assert_refused(hub.resolve(MODEL), "set HF_TOKEN");
    hub.token = Some("secret".into());
    hub.resolve(MODEL).unwrap();
}

#[test]
fn a_listed_path_stays_inside_the_cache() {
    let (dir, server) = (tempdir().unwrap(), serve(&["../m.gguf"]));
    assert!(server.hub(dir.path()).resolve(MODEL).unwrap_err().to_string().contains("not sound"));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn safetensors_are_imported_and_the_import_outlives_them() {
    let (dir, server) = (tempdir().unwrap(), Server::start(Checkpoint::llama().files()));
    let hub = server.hub(dir.path());
    let type_of = |path: &PathBuf| Gguf::open(path).unwrap().tensor("blk.0.attn_q.weight").unwrap().ty;
    assert_refused(hub.resolve("hf:owner/repo:iq1_s"), "read but not written");
    assert!(starts(&server).is_empty());
    assert_eq!(type_of(&hub.resolve(MODEL).unwrap()), WeightType::Q8_0);
    let (cached, out) = (hub.resolve("hf:owner/repo:Q4_K").unwrap(), dir.path().join("out.gguf"));
    assert_eq!(type_of(&cached), WeightType::Q4_K);
    hub.import(MODEL, &out, Some(WeightType::Q4_K)).unwrap();
    assert!(fs::read(&out).unwrap() == fs::read(&cached).unwrap());

    fs::remove_dir_all(&hub.hf_cache).unwrap();
    assert_eq!(hub.resolve("hf:owner/repo:q4_k").unwrap(), cached);
    assert_eq!(starts(&server).len(), 6);
}

#[test]
fn an_unknown_architecture_is_refused_before_its_weights_come() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.config["model_type"] = "bert".into();
    let (dir, server) = (tempdir().unwrap(), Server::start(checkpoint.files()));
    assert_refused(server.hub(dir.path()).resolve(MODEL), "`bert`");
    assert!(server.state().fetched.iter().all(|(name, _)| name.ends_with(".json")));
}

#[test]
fn a_damaged_header_is_named_by_its_repository() {
    let (dir, server) = (tempdir().unwrap(), serve(&["m.gguf"]));
    assert_refused(server.hub(dir.path()).headers(MODEL), "hf:owner/repo: m.gguf: this is not a GGUF file");
}

#[test]
fn headers_are_read_without_the_weights() {
    let dir = tempdir().unwrap();
    let whole = Gguf::open(crate::hub(dir.path()).resolve("synth:granitemoe-small").unwrap()).unwrap();
    let server = Server::start([("m.gguf".into(), fs::read(&whole.paths()[0]).unwrap())].into());
    server.state().faults = [Fault::CutAfter(17 << 20)].into();
    let hub = server.hub(dir.path());
    let empty = tempdir().unwrap();
    for outline in [hub.headers(MODEL), crate::hub(empty.path()).headers("synth:granitemoe-small")] {
        let outline = outline.unwrap();
        assert_eq!(outline.metadata(), whole.metadata());
        assert!(
            outline.tensors().iter().map(|tensor| tensor.info()).eq(whole.tensors().iter().map(|tensor| tensor.info()))
        );
    }
    assert_eq!(starts(&server), [0]);
    assert!(!hub.hf_cache.exists());
    assert_eq!(hub.headers("synth:qwen3.6-35b").unwrap().tensors().len(), 753);
    assert_eq!(fs::read_dir(hub.cache.join("models")).unwrap().count(), 1);
}
