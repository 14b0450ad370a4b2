//! Every form of a data set gives the same images and labels, or a message that names the cause.

use std::io::Write;
use std::path::Path;

use flate2::{Compression, write::GzEncoder};
use lockstep_common::{Dataset, Purpose, Random, Shape};
use lockstep_formats::write::{self, NpzOptions};
use lockstep_formats::{Source, Split, idx};

/// `{'x': uint8 [[[1, 2], [3, 4]]], 'y': uint8 [7]}`, in the instructions that NumPy writes.
const PICKLE: &[u8] = b"\x80\x03}(U\x01xcm\n_reconstruct\nq\x01)R(K\x01K\x01K\x02K\x02\x87cm\ndtype\n\
    U\x02u1\x85R(K\x03U\x01|tbq\x02\x89C\x04\x01\x02\x03\x04tbU\x01yh\x01)R(K\x01K\x01\x85h\x02\x89C\x01\x07tbu.";

fn digits() -> Dataset {
    let mnist = Path::new(env!("CARGO_MANIFEST_DIR")).join("../data/mnist");
    Source::new(mnist).read(Split::Test).unwrap().select(0..100)
}

fn idx_file(code: u8, sizes: &[u32], body: &[u8]) -> Vec<u8> {
    let sizes: Vec<u8> = sizes.iter().flat_map(|size| size.to_be_bytes()).collect();
    [&[0, 0, code, sizes.len() as u8 / 4], &sizes[..], body].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn read_folder(files: &[(&str, &[u8])]) -> anyhow::Result<Dataset> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    Source::new(folder.path()).read(Split::Train)
}

fn decode(bytes: impl AsRef<[u8]>) -> anyhow::Result<Dataset> {
    Source::new("").decode(bytes.as_ref(), None).map(Option::unwrap)
}

#[track_caller]
fn assert_names<T: std::fmt::Debug>(result: anyhow::Result<T>, cause: &str) {
    let error = format!("{:#}", result.expect_err(cause));
    assert!(error.contains(cause), "expected {cause:?} in {error:?}");
}

/// `row` gets the index, the label and the pixels.
fn table(header: &str, pixel: fn(u8) -> String, row: fn(usize, u16, &str) -> String) -> String {
    let data = digits();
    let pixels =
        |index| data.image(index).iter().map(|&byte| pixel(byte)).collect::<Vec<_>>().join(",");
    let rows = (0..data.len()).map(|index| row(index, data.labels()[index], &pixels(index)) + "\n");
    header.to_owned() + &rows.collect::<String>()
}

fn columns(name: fn(usize) -> String) -> String {
    (0..784).map(name).collect::<Vec<_>>().join(",")
}

#[test]
fn tables_are_read_as_people_save_them() {
    let whole = |byte: u8| byte.to_string();
    let first = |_, label, pixels: &str| format!("{label},{pixels}");
    let names = columns(|index| format!("pixel{index}"));
    let (plain, kaggle) =
        (table("", whole, first), table(&format!("label,{names}\n"), whole, first));
    let fractions = table("", |byte| format!("{:.4}", f32::from(byte) / 255.0), first);
    let forms = [
        plain.clone(),
        kaggle.clone(),
        table(
            &format!("label,{}\n", columns(|i| format!("{}x{}", i / 28 + 1, i % 28 + 1))),
            whole,
            first,
        ),
        table(
            &format!("{},\"class\"\n", columns(|i| format!("\"pixel{}\"", i + 1))),
            whole,
            |_, label, pixels| format!("{pixels},\"{label}\""),
        ),
        table(&format!("{names},Ziffer\n"), whole, |_, label, pixels| format!("{pixels},{label}")),
        table(&format!(",label,{names}\n"), whole, |index, label, pixels| {
            format!("{index},{label},{pixels}")
        }),
        table(
            &format!(",0,{}\n", columns(|i| (i + 1).to_string())),
            whole,
            |index, label, pixels| format!("{index},{label},{pixels}"),
        ),
        table(&format!("note,label,{names}\n"), whole, |_, label, pixels| {
            format!("\"a,\nb\",{label},{pixels}")
        }),
        format!("\u{feff}{}", kaggle.replace('\n', "\r\n")),
        plain.replace('\n', "\r"),
        kaggle.replace(',', ";"),
        kaggle.replace(',', "\t"),
        kaggle.replace(',', " , "),
        plain.replace('\n', ",\n\n,,,\n"),
        format!("My digits, 2026\n\n{kaggle}"),
        format!("sep=;\n{}", plain.replace(',', ";")),
        table("", |byte| format!("{byte}.0"), |_, label, pixels| format!("{label}.0,{pixels}")),
        fractions.replace(',', ";").replace('.', ","),
        fractions,
        table("", |byte| format!("{:.18e}", f64::from(byte) / 255.0), first).replace(',', " "),
    ];
    let clean = digits();
    for (index, form) in forms.iter().enumerate() {
        assert_eq!(
            decode(form).map_err(|error| error.to_string()),
            Ok(clean.clone()),
            "form {index}"
        );
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{kaggle}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(decode(utf16).unwrap() == clean && decode(gzip(plain.as_bytes())).unwrap() == clean);

    let unlabelled =
        decode(table(&format!("{names}\n"), whole, |_, _, pixels| pixels.to_owned())).unwrap();
    assert!(!unlabelled.has_labels() && unlabelled.images() == clean.images());
    assert_names(
        decode(table("", whole, |_, label, pixels| format!("{pixels},{label}"))),
        "label seems to be last",
    );
}

#[test]
fn a_bad_table_gets_its_place_and_its_cause_named() {
    for (text, cause) in [
        ("1,0,0,0,9\r\n\r\n2,0,0\r\n", "line 3, column 4: expected 5 cells in the row, found 3"),
        ("1,0,0,0,9\n2,0,0,0,9,9\n", "line 2, column 6: expected 5 cells"),
        ("1,0,0,0,9\n2,0,,0,9\n", "line 2, column 3 is empty"),
        ("1,0,0,0,9\n2,0,256,0,9\n", "line 2, column 3 is \"256\""),
        ("1,0,0,0,9\n2,0,-1,0,9\n", "line 2, column 3 is \"-1\""),
        ("1,0,0,0,9\n2,0,NaN,0,9\n", "line 2, column 3 is \"NaN\""),
        ("1,0,0,0,9\n,0,0,0,9\n", "line 2, column 1: the label is empty"),
        (
            "1,0,0,0,9\n2,0.5,0,0,0\n",
            "line 2, column 2 is a fraction, but line 1, column 5 is above 1",
        ),
        ("1,0,0,0,0,0,9\n", "--shape"),
        (
            &("1,0,0,0,9\n".repeat(10) + "NaN,0,0,0,9"),
            "line 11, column 1: the label \"NaN\" is not a number",
        ),
        (
            "cat,0,0,0,9\nCAT.,0,0,0,9",
            "line 2, column 1: the label \"CAT.\" is also spelled \"cat\"",
        ),
        ("label,p1,p2,p3,p4\n", "no rows"),
        ("\n", "empty"),
        ("<!DOCTYPE html>", "a web page"),
    ] {
        assert_names(decode(text), cause);
    }
}

#[test]
fn idx_folders_are_read_as_people_have_them() {
    let clean = digits();
    let bytes: Vec<u8> = clean.labels().iter().map(|&label| label as u8).collect();
    let (images, labels) =
        (idx_file(8, &[100, 28, 28], clean.images()), idx_file(8, &[100], &bytes));
    let floats: Vec<u8> =
        clean.images().iter().flat_map(|&byte| (f32::from(byte) / 255.0).to_be_bytes()).collect();
    let qmnist: Vec<u8> = bytes
        .iter()
        .flat_map(|&label| [label.into(), 4, 2500, 0, 1, 99, 0, 0])
        .flat_map(i32::to_be_bytes)
        .collect();
    let transposed: Vec<u8> =
        (0..78_400).map(|i| clean.image(i / 784)[i % 28 * 28 + i % 784 / 28]).collect();
    let (usual_images, usual_labels) = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte");
    let forms: [&[(&str, &[u8])]; 8] = [
        &[("train-images-idx3-ubyte.gz", &gzip(&images)), ("train-labels-idx1-ubyte.gz", &labels)],
        &[("Train-Images.idx3-ubyte", &gzip(&images)), ("Train-Labels.idx1-ubyte", &labels)],
        &[
            ("MNIST/raw/train-images-idx3-ubyte", &images),
            ("MNIST/raw/train-images-idx3-ubyte.gz", &gzip(&images)),
            ("MNIST/raw/train-labels-idx1-ubyte", &labels),
        ],
        &[
            ("train-images-idx3-ubyte/train-images.idx3-ubyte", &images),
            ("train-labels-idx1-ubyte/train-labels.idx1-ubyte", &labels),
        ],
        &[(usual_images, &images), (usual_labels, &labels), ("._train-images-idx3-ubyte", b"")],
        &[(usual_images, &idx_file(0x0d, &[100, 28, 28], &floats)), (usual_labels, &labels)],
        &[
            ("qmnist-train-images-idx3-ubyte", &images),
            ("qmnist-train-labels-idx2-int", &idx_file(0x0c, &[100, 8], &qmnist)),
        ],
        &[
            ("emnist-digits-train-images-idx3-ubyte", &idx_file(8, &[100, 28, 28], &transposed)),
            ("emnist-digits-train-labels-idx1-ubyte", &labels),
        ],
    ];
    for files in forms {
        assert_eq!(read_folder(files).unwrap(), clean, "{}", files[0].0);
    }

    let from_one: Vec<u8> = bytes.iter().map(|label| label + 1).collect();
    let letters =
        read_folder(&[(usual_images, &images), (usual_labels, &idx_file(8, &[100], &from_one))])
            .unwrap();
    assert!(
        letters.labels() == clean.labels()
            && letters.names()[0] == "1"
            && letters.names()[9] == "10"
    );
    assert_names(read_folder(&[(usual_images, &images)]), "lacks its partner");
    assert_names(
        read_folder(&[
            ("a-train-images-idx3-ubyte", &images),
            ("b-train-images-idx3-ubyte", &images),
        ]),
        "different data sets",
    );
}

#[test]
fn a_bad_idx_file_gets_its_cause_named() {
    let (images, labels) =
        (idx_file(8, &[2, 1, 3], &[1, 2, 3, 4, 5, 6]), idx_file(8, &[2], &[0, 1]));
    let packed = gzip(&images);
    for (images, labels, cause) in [
        (&[][..], &labels, "ends inside its header"),
        (b"<!DOCTYPE html>", &labels, "a web page"),
        (b"label,pixel0", &labels, "not an IDX file"),
        (&labels, &images, "expected images in the-images"),
        (&images[..20], &labels, "promises 6 bytes, and it ends after 4"),
        (&packed[..packed.len() - 4], &labels, "cut off"),
        (&[&images[..], &[0]].concat(), &labels, "holds more than"),
        (&images, &idx_file(8, &[3], &[0, 1, 0]), "has 3 labels"),
        (&idx_file(8, &[0, 1, 3], &[]), &idx_file(8, &[0], &[]), "no data"),
        (&idx_file(8, &[u32::MAX; 3], &[]), &idx_file(8, &[u32::MAX], &[]), "past the limit"),
    ] {
        let read = || idx::read(("the-images", images), ("the-labels", &labels[..]), None, None);
        assert_names(read(), cause);
        assert_names(read(), "the-images");
    }
}

#[test]
fn random_sets_survive_every_conversion() {
    for seed in 0..24 {
        let mut random = Random::new(seed, Purpose::Testing, 0, 0);
        let [height, width] = [(); 2].map(|()| 2 + random.below(6) as usize);
        let shape = Shape { height, width, channels: if seed % 2 == 0 { 1 } else { 3 } };
        let names = [["0", "1", "2"], ["2", "10", "300"], ["=cat, big", "train", "Émile"]]
            [seed as usize % 3];
        let parts = [Split::Train, Split::Test].map(|split| {
            let images = (0..30 * shape.pixels()).map(|_| random.below(256) as u8).collect();
            let labels: Vec<&str> = (0..30)
                .map(|index| names[if index < 3 { index } else { random.below(3) as usize }])
                .collect();
            (Some(split), Dataset::unlabelled(shape, images).unwrap().with_labels(&labels).unwrap())
        });
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let all_options = NpzOptions { normalize: true, flatten: true, one_hot: true };
        write::idx(&parts, &path("idx")).unwrap();
        write::csv(&parts, &path("csv")).unwrap();
        write::png(&parts, &path("png")).unwrap();
        std::fs::write(path("npz"), write::npz(&parts, NpzOptions::default()).unwrap()).unwrap();
        std::fs::write(path("flat"), write::npz(&parts, all_options).unwrap()).unwrap();
        for (form, shape) in [
            ("idx", None),
            ("png", None),
            ("npz", None),
            ("csv", Some(shape)),
            ("flat", Some(shape)),
        ] {
            for (split, data) in &parts {
                let read = Source { path: path(form), shape }.read(split.unwrap());
                assert_eq!(
                    read.map_err(|error| format!("{error:#}")).as_ref(),
                    Ok(data),
                    "{form} {seed}"
                );
            }
        }
        assert!(!std::fs::read_to_string(path("csv/train.csv")).unwrap().contains("\"="));
        assert_names(write::csv(&parts, &path("png")), "exists already");
    }
}

#[test]
fn picture_folders_match_classes_by_name_and_skip_what_is_hidden() {
    let (folder, clean) = (tempfile::tempdir().unwrap(), digits());
    let top = folder.path().join("set");
    write::png(
        &[(Some(Split::Train), clean.clone()), (Some(Split::Test), clean.select(0..2))],
        &top,
    )
    .unwrap();
    std::fs::rename(top.join("train"), top.join("Training")).unwrap();
    for name in ["Training/3/._00018.png", "Training/.DS_Store", "Training/3/Thumbs.db"] {
        std::fs::write(top.join(name), "x").unwrap();
    }
    let source = Source::new(folder.path());
    assert_eq!(source.read(Split::Train).unwrap(), clean);
    let test = source.read(Split::Test).unwrap().with_names(clean.names().to_vec()).unwrap();
    assert_eq!(test.labels(), [7, 2]);
    assert_eq!(Source::new(top.join("Training")).read(Split::Train).unwrap(), clean);

    image::GrayImage::new(5, 5).save(top.join("Training/3/small.png")).unwrap();
    assert_names(source.read(Split::Train), "small.png is 5 x 5");
}

#[test]
fn a_pickle_is_read_and_never_run() {
    let data = decode(PICKLE).unwrap();
    assert_eq!((data.image(0), data.names()), (&[1, 2, 3, 4][..], &["7".to_owned()][..]));
    assert_names(decode(b"\x80\x02}U\x01xcos\nsystem\nU\x04true\x85Rs."), "not a NumPy array");
}

#[test]
fn what_unpacks_past_the_limit_is_refused() {
    assert_names(decode(gzip(&vec![0; 1 << 24]).repeat(129)), "unpacks past the limit");
}

#[test]
fn damage_never_panics() {
    let (folder, mut random) =
        (tempfile::tempdir().unwrap(), Random::new(0, Purpose::Testing, 0, 0));
    let npz = folder.path().join("npz");
    std::fs::write(
        &npz,
        write::npz(&[(None, Dataset::synthetic(2, 0))], NpzOptions::default()).unwrap(),
    )
    .unwrap();
    let table = b"label;a1;a2;a3;a4\r\n\"1\";0;0,5;1;0\r\n2;0;0;0;1e0\r\n".to_vec();
    let images = idx_file(0x0b, &[2, 1, 2], &[0, 1, 0, 2, 0, 3, 0, 4]);
    for whole in [PICKLE.to_vec(), std::fs::read(npz).unwrap(), gzip(&table), table, images] {
        assert!(decode(&whole).is_ok());
        for _ in 0..3000 {
            let mut damaged = whole.clone();
            for _ in 0..=random.below(3) {
                let (place, other) = (
                    random.below(whole.len() as u64) as usize,
                    random.below(whole.len() as u64) as usize,
                );
                damaged[place] = [random.below(256) as u8, whole[other]][random.below(2) as usize];
            }
            damaged.truncate(random.below(4 * whole.len() as u64) as usize);
            let _ = Source::new("").decode(&damaged, None);
        }
    }
}
