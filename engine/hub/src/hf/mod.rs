//! Hugging Face repositories, kept in the cache layout that its own clients use:
//! `models--owner--repo/{refs/<revision>, snapshots/<commit>/<path>, blobs/<hash>}`.

mod choose;
mod client;
mod download;

pub(crate) use choose::model_files;

use crate::names::{is_hash, is_name_char};
use crate::{Error, Hub, Result, cache, import, names};
use client::{Blob, Client};
use indicatif::HumanBytes;
use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use strata_gguf::Gguf;

/// Starts a label that picks among the encoders of images.
pub(crate) const MMPROJ: &str = "mmproj:";

/// `owner/repo[@revision]`.
#[derive(Clone, Copy)]
pub(crate) struct Address<'a> {
    pub(crate) id: &'a str,
    revision: &'a str,
}

impl<'a> Address<'a> {
    pub(crate) fn parse(text: &'a str) -> Option<Self> {
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        let id = id.trim_end_matches('/');
        let is_name = |name: &str| !name.is_empty() && !name.starts_with('.') && name.chars().all(is_name_char);
        (id.split('/').count() == 2 && id.split('/').chain(revision.split('/')).all(is_name))
            .then_some(Self { id, revision })
    }

    /// The repository's name without its owner.
    pub(crate) fn name(&self) -> &'a str {
        self.id.rsplit('/').next().unwrap_or(self.id)
    }
}

/// What a repository offers for a request.
pub(crate) enum Choice {
    /// One file, or every shard in order.
    Gguf(Vec<String>),
    Safetensors,
}

/// One commit of a repository.
pub(crate) struct Repository<'a> {
    hub: &'a Hub,
    address: Address<'a>,
    commit: String,
    /// The server's files, or without a server the cache's, which have no blob to fetch.
    files: BTreeMap<String, Option<Blob>>,
}

impl<'a> Repository<'a> {
    /// As [`peek`](Self::peek), and then records the commit for use without a server. That comes last, so that an
    /// interrupted update leaves the last whole commit in use.
    pub(crate) fn with<T>(hub: &'a Hub, address: Address<'a>, work: impl Fn(&Self) -> Result<T>) -> Result<T> {
        Self::peek(hub, address, |repository| {
            let result = work(repository)?;
            repository.record_commit().unwrap_or_else(|error| tracing::warn!("{error}"));
            Ok(result)
        })
    }

    /// Runs `work` on the revision as the server has it now, or as the cache has it if the server cannot be asked.
    pub(crate) fn peek<T>(hub: &'a Hub, address: Address<'a>, work: impl Fn(&Self) -> Result<T>) -> Result<T> {
        let mut repository = Self { hub, address, commit: String::new(), files: BTreeMap::new() };
        if hub.offline {
            if !repository.list_cache()? {
                return Err(repository.error("this is not downloaded"));
            }
            return work(&repository);
        }
        match Client::new(hub).list(address) {
            Ok((commit, files)) => {
                repository.commit = commit;
                repository.files = files.into_iter().map(|(path, blob)| (path, Some(blob))).collect();
                work(&repository)
            }
            Err(error) if repository.list_cache()? => {
                tracing::warn!("{error}; looking in the cache");
                work(&repository).map_err(|cached| if matches!(cached, Error::Input { .. }) { error } else { cached })
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) fn commit(&self) -> &str {
        &self.commit
    }

    /// Picks the GGUF file that `label` names, or else the safetensors.
    pub(crate) fn choose(&self, label: Option<&str>) -> Result<Choice> {
        if let Some(label) = label.and_then(|label| label.strip_prefix(MMPROJ)) {
            let found = choose::mmproj(self.files.keys().map(String::as_str), label);
            return found.map(|file| Choice::Gguf(vec![file.into()])).map_err(|problem| self.error(problem));
        }
        let models = model_files(self.files.keys().map(String::as_str));
        let has_safetensors =
            ["model.safetensors", import::INDEX_FILE].iter().any(|name| self.files.contains_key(*name));
        match choose::by_label(&models, label) {
            Some(first) => Ok(Choice::Gguf(choose::shards(first))),
            None if has_safetensors => Ok(Choice::Safetensors),
            None if models.is_empty() => Err(self.error("this holds no GGUF file and no model.safetensors")),
            None => {
                let problem =
                    label.map_or("there is no usual choice".into(), |label| format!("`{label}` names no single file"));
                Err(self.error(format!("{problem}; add `:` and the end of one of these names: {}", models.join(", "))))
            }
        }
    }

    /// Gives the path of the first shard.
    pub(crate) fn download_gguf(&self, shards: &[String]) -> Result<PathBuf> {
        self.download(shards.iter().map(String::as_str))?;
        Ok(self.snapshot().join(&shards[0]))
    }

    /// Reads the shards' headers into memory, unless the cache has all there is to get.
    pub(crate) fn download_headers(&self, shards: &[String]) -> Result<Option<Gguf>> {
        // Of the first shard, which has the keys, and of each other. The first try is enough for the largest
        // vocabularies, and the second for any header that the reader accepts.
        const STARTS: [[u64; 2]; 2] = [[16 << 20, 1 << 20], [96 << 20, 16 << 20]];
        let blobs: Option<Vec<_>> = shards.iter().map(|name| Some((name, self.files.get(name)?.as_ref()?))).collect();
        let is_missing = |(name, blob): &(&String, &Blob)| !blob.has_size_of(&self.snapshot().join(name));
        let Some(blobs) = blobs.filter(|blobs| blobs.iter().any(is_missing)) else { return Ok(None) };
        let client = Client::new(self.hub);
        let open = |[first, others]: [u64; 2]| {
            let starts = blobs.iter().enumerate().map(|(index, (name, blob))| {
                let url = client.file_url(self.address, &self.commit, name);
                let start = download::fetch_start(&client, &url, blob, if index == 0 { first } else { others })?;
                Ok((self.snapshot().join(name), start, blob.size))
            });
            Ok(Gguf::from_headers(&starts.collect::<Result<Vec<_>>>()?)?)
        };
        let opened = match open(STARTS[0]) {
            Err(Error::Gguf(_)) => open(STARTS[1]),
            opened => opened,
        };
        opened.map(Some).map_err(|error| match error {
            Error::Gguf(strata_gguf::Error::Invalid { path, problem }) => {
                self.error(format!("{}: {problem}", path.file_name().unwrap_or_default().display()))
            }
            other => other,
        })
    }

    /// Gives the folder.
    pub(crate) fn download_safetensors(&self) -> Result<PathBuf> {
        let folder = self.snapshot();
        self.download(import::SIDE_FILES.into_iter().filter(|name| self.files.contains_key(*name)))?;
        import::check_side_files(&folder)?;
        self.download(import::weight_files(&folder)?.iter().map(String::as_str))?;
        Ok(folder)
    }

    fn download<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<()> {
        let find =
            |name| self.files.get_key_value(name).ok_or_else(|| self.error(format!("its file {name} is missing")));
        let client = Client::new(self.hub);
        for (name, blob) in names.map(find).collect::<Result<Vec<_>>>()? {
            let link = self.snapshot().join(name);
            let Some(blob) = blob.as_ref().filter(|blob| !blob.has_size_of(&link)) else { continue };
            let _held = self.lock(&blob.hash)?;
            if blob.has_size_of(&link) {
                continue;
            }
            let stored = self.root().join("blobs").join(&blob.hash);
            if !blob.has_size_of(&stored) {
                let (url, size) = (client.file_url(self.address, &self.commit, name), HumanBytes(blob.size));
                let advice = "and run again to resume, or set HF_HUB_CACHE to a folder on another disk";
                download::fetch(&client, &url, name, blob, &stored)
                    .map_err(|error| error.if_no_room(format!("make room for the {size} of {name} {advice}")))?;
            }
            cache::create_parent(&link)?;
            let relative = format!("{}blobs/{}", "../".repeat(name.split('/').count() + 1), blob.hash);
            // A link that is there leads nowhere, or to a file of the wrong size.
            let _ = fs::remove_file(&link);
            // Without the right to make links, the snapshot holds the file itself.
            strata_system::symlink(relative.as_ref(), &link)
                .or_else(|_| fs::rename(&stored, &link))
                .map_err(Error::io("create", &link))?;
        }
        Ok(())
    }

    /// Takes the commit and the files from the cache, and says whether it knows the revision.
    fn list_cache(&mut self) -> Result<bool> {
        let recorded = fs::read_to_string(self.reference()).ok();
        let commit = recorded.as_deref().map_or(self.address.revision, str::trim);
        if !is_hash(commit, 40) {
            return Ok(false);
        }
        self.commit = commit.into();
        let mut folders = Vec::from_iter(self.snapshot().is_dir().then(String::new));
        while let Some(folder) = folders.pop() {
            for name in names::file_names(&self.snapshot().join(&folder))? {
                let (path, name) = (self.snapshot().join(&folder).join(&name), format!("{folder}{name}"));
                if path.is_file() {
                    self.files.insert(name, None);
                } else if !path.is_symlink() && path.is_dir() {
                    folders.push(name + "/");
                }
            }
        }
        Ok(true)
    }

    fn record_commit(&self) -> Result<()> {
        let path = self.reference();
        if self.address.revision == self.commit || fs::read_to_string(&path).is_ok_and(|old| old == self.commit) {
            return Ok(());
        }
        cache::create_parent(&path)?;
        let _held = self.lock("refs")?;
        let temporary = self.root().join("ref.partial");
        fs::write(&temporary, &self.commit)
            .and_then(|()| fs::rename(&temporary, &path))
            .map_err(Error::io("write", &path))
    }

    fn lock(&self, name: &str) -> Result<fs::File> {
        cache::lock(&self.hub.hf_cache.join(".locks").join(self.folder_name()).join(format!("{name}.lock")))
    }

    fn folder_name(&self) -> String {
        format!("models--{}", self.address.id.replace('/', "--"))
    }

    fn root(&self) -> PathBuf {
        self.hub.hf_cache.join(self.folder_name())
    }

    fn reference(&self) -> PathBuf {
        self.root().join("refs").join(self.address.revision)
    }

    fn snapshot(&self) -> PathBuf {
        self.root().join("snapshots").join(&self.commit)
    }

    fn error(&self, problem: impl ToString) -> Error {
        let scope = if self.hub.offline { " (in the cache alone, as HF_HUB_OFFLINE is set)" } else { "" };
        Error::input(format!("hf:{}{scope}", self.address.id), problem)
    }
}
