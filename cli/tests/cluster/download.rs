//! Downloads, from a server of the test's own.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use lockstep::download::{RemoteDataset, RemoteFile};
use sha2::{Digest, Sha256};

use crate::support::Site;

/// The first part of a path says how it answers. Returns its address, and the paths asked for.
fn server() -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (log, asked)) =
        (format!("http://{}", listener.local_addr().unwrap()), mpsc::channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let (code, length, body) = match path.split('/').nth(1).unwrap() {
                "good" => (200, 6, "digits"),
                "cut" => (200, 6, "dig"),
                "wrong" => (200, 6, "DIGITS"),
                "page" => (200, 6, "<html>"),
                _ => (404, 0, ""),
            };
            log.send(path.to_owned()).unwrap();
            write!(
                stream,
                "HTTP/1.1 {code} -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n{body}"
            )
            .unwrap();
        }
    });
    (address, asked)
}

#[test]
fn only_a_whole_and_right_file_is_cached_and_it_is_fetched_once() {
    let (site, (server, asked)) = (Site::new(), server());
    let mirrors = ["gone", "cut", "wrong", "page", "good"].map(|kind| format!("{server}/{kind}"));
    let mirrors = mirrors.each_ref().map(String::as_str);
    let files =
        [RemoteFile { name: "file", bytes: 6, sha256: &format!("{:x}", Sha256::digest("digits")) }];
    let fetch = |mirrors| {
        RemoteDataset { name: "set", mirrors, files: &files }.fetch_into(&site.path("cache"))
    };

    let error = fetch(&mirrors[..4]).unwrap_err().to_string();
    assert!(
        ["404", "cut off", "checksum", "web page"].iter().all(|cause| error.contains(cause)),
        "{error}"
    );
    assert_eq!(site.list("cache/set"), [""; 0]);
    let file = fetch(&mirrors).unwrap().join("file");
    fetch(&mirrors).unwrap();
    assert_eq!(asked.try_iter().count(), 9);

    std::fs::write(&file, "damage").unwrap();
    fetch(&mirrors[4..]).unwrap();
    assert_eq!(std::fs::read(file).unwrap(), b"digits");
}

#[test]
fn named_sets_come_from_the_mirror() {
    let (site, (server, asked)) = (Site::new(), server());
    for (words, file) in [
        ("train fashion", "fashion-mnist/t10k-images-idx3-ubyte.gz"),
        ("data info kmnist", "kmnist/t10k-images-idx3-ubyte.gz"),
        ("train --data cifar-10", "cifar-10/cifar-10-binary.tar.gz"),
    ] {
        site.start(site.command(words).env("LOCKSTEP_MIRROR", format!("{server}/page/")))
            .fails("web page");
        assert_eq!(asked.recv().unwrap(), format!("/page/{file}"));
    }
}
