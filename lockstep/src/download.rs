//! Downloads a known data set once. Only a file with the right checksum ever enters the cache.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lockstep_files::{self as files, Access};
use lockstep_jobs::sha256;

const TIMEOUT: Duration = Duration::from_secs(30);

/// In the order in which `ureq` looks at them.
const PROXY_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub struct RemoteDataset<'a> {
    pub name: &'a str,
    /// Addresses of folders, tried in turn.
    pub mirrors: &'a [&'a str],
    pub files: &'a [RemoteFile<'a>],
}

pub struct RemoteFile<'a> {
    pub name: &'a str,
    pub bytes: u64,
    pub sha256: &'a str,
}

pub const DOWNLOADABLE: [RemoteDataset; 3] = [
    RemoteDataset {
        name: "fashion-mnist",
        mirrors: &[
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        ],
        files: &[
            RemoteFile {
                name: "t10k-images-idx3-ubyte.gz",
                bytes: 4_422_102,
                sha256: "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            },
            RemoteFile {
                name: "t10k-labels-idx1-ubyte.gz",
                bytes: 5_148,
                sha256: "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
            },
            RemoteFile {
                name: "train-images-idx3-ubyte.gz",
                bytes: 26_421_880,
                sha256: "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            },
            RemoteFile {
                name: "train-labels-idx1-ubyte.gz",
                bytes: 29_515,
                sha256: "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            },
        ],
    },
    RemoteDataset {
        name: "kmnist",
        mirrors: &[
            "https://codh.rois.ac.jp/kmnist/dataset/kmnist",
            "http://codh.rois.ac.jp/kmnist/dataset/kmnist",
        ],
        files: &[
            RemoteFile {
                name: "t10k-images-idx3-ubyte.gz",
                bytes: 3_041_136,
                sha256: "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            },
            RemoteFile {
                name: "t10k-labels-idx1-ubyte.gz",
                bytes: 5_120,
                sha256: "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
            },
            RemoteFile {
                name: "train-images-idx3-ubyte.gz",
                bytes: 18_165_135,
                sha256: "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            },
            RemoteFile {
                name: "train-labels-idx1-ubyte.gz",
                bytes: 29_497,
                sha256: "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            },
        ],
    },
    RemoteDataset {
        name: "cifar-10",
        mirrors: &["https://www.cs.toronto.edu/~kriz"],
        files: &[RemoteFile {
            name: "cifar-10-binary.tar.gz",
            bytes: 170_052_171,
            sha256: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        }],
    },
];

impl RemoteDataset<'_> {
    /// Returns its folder in LOCKSTEP_CACHE, or else in the user's cache. LOCKSTEP_MIRROR replaces
    /// the mirrors by a server that has a folder of this name.
    pub fn fetch(&self) -> Result<PathBuf> {
        let cache = std::env::var_os("LOCKSTEP_CACHE").map(PathBuf::from);
        let cache = cache.or_else(|| Some(dirs::cache_dir()?.join("lockstep")));
        let cache = cache.context("there is no home folder to download to; set LOCKSTEP_CACHE")?;
        let Ok(server) = std::env::var("LOCKSTEP_MIRROR") else { return self.fetch_into(&cache) };
        let mirror = format!("{}/{}", server.trim_end_matches('/'), self.name);
        RemoteDataset { mirrors: &[&mirror], ..*self }.fetch_into(&cache)
    }

    pub fn fetch_into(&self, cache: &Path) -> Result<PathBuf> {
        let folder = cache.join(self.name);
        for file in self.files {
            let path = folder.join(file.name);
            if !files::read(&path, file.bytes).is_ok_and(|bytes| file.check(&bytes).is_ok()) {
                let bytes = self.download(file)?;
                files::create_folder(&folder, Access::Usual)?;
                files::write(&path, &bytes, Access::Usual)?;
            }
        }
        Ok(folder)
    }

    fn download(&self, file: &RemoteFile) -> Result<Vec<u8>> {
        check_proxy()?;
        let mut failures = String::new();
        for mirror in self.mirrors {
            let url = format!("{mirror}/{}", file.name);
            match file.download(&url) {
                Ok(bytes) => return Ok(bytes),
                Err(error) => failures += &format!("\n  {url}: {error:#}"),
            }
        }
        let advice = "get its files another way, and name their folder with --data";
        bail!("cannot download {}; {advice}{failures}", self.name)
    }
}

/// `ureq` ignores a proxy that it cannot parse, and would then connect directly.
fn check_proxy() -> Result<()> {
    let set = |name| Some((name, std::env::var_os(name).filter(|value| !value.is_empty())?));
    let Some((name, value)) = PROXY_VARIABLES.into_iter().find_map(set) else { return Ok(()) };
    // The value may hold a password, so the message leaves it out.
    ensure!(
        value.to_str().is_some_and(|url| ureq::Proxy::new(url).is_ok()),
        "{name} is no proxy's address; write it like http://HOST:PORT or socks5h://HOST:PORT, or unset it"
    );
    Ok(())
}

impl RemoteFile<'_> {
    fn download(&self, url: &str) -> Result<Vec<u8>> {
        #[expect(deprecated, reason = "the checksum protects the data, and nothing here is secret")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let (config, timeout) = (ureq::Agent::config_builder(), Some(TIMEOUT));
        let config = config.timeout_resolve(timeout).timeout_connect(timeout);
        let agent: ureq::Agent = config.timeout_per_read(timeout).build().into();
        let body = agent.get(url).call()?.into_body().into_reader().take(self.bytes + 1);

        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
        let bar = ProgressBar::new(self.bytes).with_style(style).with_message(self.name.to_owned());
        let mut body = bar.with_finish(ProgressFinish::AndClear).wrap_read(body);
        let mut bytes = Vec::new();
        body.read_to_end(&mut bytes).context("the download is cut off")?;
        self.check(&bytes).map(|()| bytes)
    }

    fn check(&self, bytes: &[u8]) -> Result<()> {
        ensure!(!bytes.trim_ascii_start().starts_with(b"<"), "it is a web page, not the file");
        ensure!(bytes.len() as u64 >= self.bytes, "the download is cut off");
        ensure!(sha256(bytes) == self.sha256, "its checksum is wrong");
        Ok(())
    }
}
