//! Downloads through a SOCKS proxy of the test's own.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use crate::support::Site;

fn read(mut stream: &TcpStream, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// It speaks SOCKS 5, and answers every request itself with a web page. Returns its address, and
/// the hosts and ports asked for.
fn proxy() -> (String, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (log, asked)) = (listener.local_addr().unwrap().to_string(), mpsc::channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let methods = read(&stream, 2)[1];
            read(&stream, methods.into());
            stream.write_all(&[5, 0]).unwrap();
            let host = match read(&stream, 4)[..] {
                [5, 1, 0, 1] => {
                    read(&stream, 4).iter().map(u8::to_string).collect::<Vec<_>>().join(".")
                }
                [5, 1, 0, 3] => {
                    String::from_utf8(read(&stream, read(&stream, 1)[0].into())).unwrap()
                }
                ref other => panic!("unexpected request {other:?}"),
            };
            let port = u16::from_be_bytes(read(&stream, 2).try_into().unwrap());
            log.send(format!("{host}:{port}")).unwrap();
            stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            stream.write_all(b"HTTP/1.1 200 -\r\nContent-Length: 6\r\n\r\n<html>").unwrap();
        }
    });
    (address, asked)
}

#[test]
fn a_download_goes_through_the_proxy_or_fails() {
    let (site, (proxy, asked)) = (Site::new(), proxy());
    let mirror = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = mirror.local_addr().unwrap().port();
    let download = |host: &str, variable: &str, value: &str| {
        let mut command = site.command("data info kmnist");
        command.env("LOCKSTEP_MIRROR", format!("http://{host}:{port}")).env(variable, value);
        site.start(&mut command)
    };

    for (scheme, host) in [("socks5", "127.0.0.1"), ("socks5h", "localhost")] {
        download(host, "ALL_PROXY", &format!("{scheme}://{proxy}")).fails("web page");
        assert_eq!(asked.try_recv().unwrap(), format!("{host}:{port}"));
    }
    // Nothing listens at the site's address.
    download("127.0.0.1", "ALL_PROXY", &format!("socks5://{}", site.http)).fails("refused");
    for variable in ["ALL_PROXY", "https_proxy"] {
        let mut process = download("127.0.0.1", variable, &format!("socks6://me:secret@{proxy}"));
        process.fails(&format!("{variable} is no proxy's address"));
        assert!(!process.log().contains("secret"));
    }

    mirror.set_nonblocking(true).unwrap();
    assert_eq!(mirror.accept().unwrap_err().kind(), ErrorKind::WouldBlock, "it was bypassed");
}
