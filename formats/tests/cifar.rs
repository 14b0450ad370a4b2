//! CIFAR-10's archive and its unpacked folder give the same images, or a message that names the cause.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use lockstep_common::{Dataset, Purpose, Random, Shape, limits};
use lockstep_formats::{Source, Split, data_files};

type Files = Vec<(&'static str, Vec<u8>)>;

/// Not in sorted order, so that a class's number differs from its label in the files.
const NAMES: &str = "j\ni\nh\ng\nf\ne\nd\nc\nb\na\n\n";

fn value(label: u8, pixel: usize, channel: usize) -> u8 {
    ((usize::from(label) + 7 * pixel + 80 * channel) % 251) as u8
}

fn batch(labels: [u8; 2]) -> Vec<u8> {
    let planes = |label| (0..3072).map(move |index| value(label, index % 1024, index / 1024));
    labels.into_iter().flat_map(|label| [label].into_iter().chain(planes(label))).collect()
}

/// The training images have the labels 0 to 9, once the batches are put in order.
fn files() -> Files {
    vec![
        ("data_batch_4.bin", batch([6, 7])),
        ("data_batch_1.bin", batch([0, 1])),
        ("batches.meta.txt", NAMES.into()),
        ("test_batch.bin", batch([9, 3])),
        ("readme.html", "<html>".into()),
        ("._data_batch_3.bin", "what macOS adds".into()),
        ("data_batch_3.bin", batch([4, 5])),
        ("data_batch_5.bin", batch([8, 9])),
        ("data_batch_2.bin", batch([2, 3])),
    ]
}

fn files_with(name: &'static str, content: Option<&[u8]>) -> Files {
    let others = files().into_iter().filter(|file| file.0 != name);
    others.chain(content.map(|bytes| (name, bytes.to_vec()))).collect()
}

fn header(name: &str, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_path(format!("cifar-10-batches-bin/{name}")).unwrap();
    header.set_size(size);
    header.set_cksum();
    header
}

fn tar(files: &Files) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        archive.append(&header(name, bytes.len() as u64), &bytes[..]).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn unpacked(files: &Files) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    tar::Archive::new(&tar(files)[..]).entries().unwrap().for_each(|entry| {
        let mut entry = entry.unwrap();
        let path = folder.path().join(entry.path().unwrap());
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::io::copy(&mut entry, &mut std::fs::File::create(path).unwrap()).unwrap();
    });
    folder
}

fn read(path: &Path) -> Result<Dataset> {
    Source::new(path).read(Split::Train)
}

fn read_file(bytes: &[u8]) -> Result<Dataset> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(file.path())
}

#[track_caller]
fn assert_names(result: Result<Dataset>, cause: &str) {
    let error = format!("{:#}", result.expect_err(cause));
    assert!(error.contains(cause), "expected {cause:?} in {error:?}");
}

#[test]
fn every_form_gives_the_images_pixel_by_pixel_with_their_names() {
    let expected = |labels: &[u8]| {
        let pixels = |&label: &u8| (0..3072).map(move |index| value(label, index / 3, index % 3));
        let names: Vec<char> = labels.iter().map(|label| char::from(b'j' - label)).collect();
        let shape = Shape { height: 32, width: 32, channels: 3 };
        let images = Dataset::unlabelled(shape, labels.iter().flat_map(pixels).collect());
        images.unwrap().with_labels(&names).unwrap()
    };
    let (train, test) = (expected(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]), expected(&[9, 3]));
    let (folder, downloads) = (unpacked(&files()), tempfile::tempdir().unwrap());
    let [archive, plain] =
        ["cifar-10-binary.tar.gz", "renamed"].map(|it| downloads.path().join(it));
    std::fs::write(&archive, gzip(&tar(&files()))).unwrap();
    std::fs::write(&plain, tar(&files())).unwrap();
    let inner = folder.path().join("cifar-10-batches-bin");
    for path in [&archive, &plain, downloads.path(), folder.path(), &inner] {
        let source = Source::new(path);
        assert_eq!(source.read(Split::Train).unwrap(), train, "{path:?}");
        assert_eq!(source.read(Split::Test).unwrap(), test, "{path:?}");
        assert_eq!(source.find(None).unwrap(), None, "{path:?}");
    }
    assert_eq!(data_files(downloads.path()).unwrap(), [archive]);
    assert_eq!(data_files(folder.path()).unwrap().len(), 7);

    let from_windows = format!("\u{feff}{}", NAMES.replace('\n', " \r\n"));
    let files = files_with("batches.meta.txt", Some(from_windows.as_bytes()));
    assert_eq!(read(unpacked(&files).path()).unwrap(), train);
}

#[test]
fn a_bad_file_is_named_in_the_archive_and_in_the_folder() {
    let cases: [(_, Option<&[u8]>, _); 8] = [
        ("data_batch_3.bin", None, "data_batch_3.bin"),
        ("data_batch_3.bin", Some(b""), "data_batch_3.bin is cut off"),
        ("data_batch_3.bin", Some(&batch([4, 5])[..5000]), "data_batch_3.bin is cut off"),
        ("data_batch_5.bin", Some(&batch([4, 10])), "image 1 of data_batch_5.bin has the label 10"),
        ("batches.meta.txt", None, "batches.meta.txt"),
        ("batches.meta.txt", Some(b"cat\ndog\n"), "10 different classes"),
        ("batches.meta.txt", Some(&b"cat\n".repeat(10)), "10 different classes"),
        ("batches.meta.txt", Some(&[b'\n'; 100_000]), "larger than the limit"),
    ];
    for (name, content, cause) in cases {
        let files = files_with(name, content);
        assert_names(read_file(&tar(&files)), cause);
        assert_names(read(unpacked(&files).path()), cause);
    }
}

#[test]
fn a_bad_archive_is_refused_with_its_cause() {
    let (plain, packed) = (tar(&files()), gzip(&tar(&files())));
    let mut wrong_checksum = packed.clone();
    wrong_checksum[packed.len() - 8] ^= 1;
    let huge = header("data_batch_1.bin", limits::FILE_BYTES + 1);
    for (bytes, cause) in [
        (plain[..2000].to_vec(), "cut off after 1488 of 6146 bytes"),
        (packed[..packed.len() / 2].to_vec(), "damaged or cut off"),
        (wrong_checksum, "damaged or cut off"),
        (tar(&[files(), files()].concat()), "two files have this name"),
        (tar(&vec![("data_batch_1", b"the Python version".to_vec())]), "--data cifar-10"),
        (huge.as_bytes().to_vec(), "larger than the limit"),
        ([packed, gzip(&vec![0; 1 << 24]).repeat(128)].concat(), "unpacks past the limit"),
    ] {
        assert_names(read_file(&bytes), cause);
    }
}

#[test]
fn one_batch_or_two_copies_are_not_taken_for_the_data_set() {
    let folder = unpacked(&files());
    let batch = folder.path().join("cifar-10-batches-bin/test_batch.bin");
    assert_names(read(&batch), "name its folder");
    std::fs::create_dir(folder.path().join("other")).unwrap();
    std::fs::copy(batch, folder.path().join("other/test_batch.bin")).unwrap();
    assert_names(read(folder.path()), "different data sets");
}

#[test]
fn damage_to_a_gzipped_archive_never_changes_the_images() {
    let (whole, mut random) = (gzip(&tar(&files())), Random::new(0, Purpose::Testing, 0, 0));
    let clean = read_file(&whole).unwrap();
    for _ in 0..500 {
        let mut damaged = whole.clone();
        damaged[random.below(whole.len() as u64) as usize] = random.below(256) as u8;
        damaged.truncate(random.below(4 * whole.len() as u64) as usize);
        assert!(read_file(&damaged).ok().is_none_or(|data| data == clean));
    }
}
