"""Where the downloadable sets are, at pinned revisions, and on what terms."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Remote:
    size: int
    terms: str
    citation: str


@dataclass(frozen=True)
class OnHub(Remote):
    """A named set's repository on Hugging Face, and the source of its split lists."""

    repository: str
    revision: str
    files: dict[str, str]
    """Each Parquet file's SHA-256."""
    lists_url: str = ""
    lists: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class InArchive(Remote):
    """A folder in the zip of a repository. GitHub makes that anew, so the images are pinned and not the zip."""

    url: str
    folder: str
    images_sha256: str
    """Of each image's SHA-256, by its path in the folder. `size` is that of the images too."""


_PACS_LISTS = {
    "art_painting_crossval_kfold.txt": "107df27227941f75cbc871a8db483d9f550d537c925aaaca8cd18eb9cc79c500",
    "art_painting_test_kfold.txt": "4943fe963e2096e55f15ec83e186007fe4bb51e85b84c5ec040528281a9affeb",
    "art_painting_train_kfold.txt": "f2b08879408bc8951cb4e6d79a0ecf8f12c2f9ebd7933499922b87c4e96cd67e",
    "cartoon_crossval_kfold.txt": "a3e6ad7b3906fda800f7b2f3c34cf9f5702ddc40375ab99cc7a181d14c5330af",
    "cartoon_test_kfold.txt": "a515fc79fdc21c42d66f4286161dd37da079ef0360c5728800b959f1558f72df",
    "cartoon_train_kfold.txt": "937e5927d409b3c3aa1f925414dfadf107a3ea734c1f6318fd1223ecbec2449c",
    "photo_crossval_kfold.txt": "94bf87cf84141c9a3b7a5748fd88f910127c73bb471546d585dd9a21be6762f0",
    "photo_test_kfold.txt": "9c5a0b350154c390d7ca73c3b67eba27116ac56d1f4c49b3d642da2b6db3df3e",
    "photo_train_kfold.txt": "4666345041ae3dd447427d46ef8a2b698a4467205dfc0bd0fd0aff636b38ba41",
    "sketch_crossval_kfold.txt": "eca14c0838824751024868e0e6ecc7380ad0f77dc327ecd3a1f948bdebf92509",
    "sketch_test_kfold.txt": "d03f5d6d35c24abd3321bab3f7f14364f91069c491f99966cc841c64a8e715ef",
    "sketch_train_kfold.txt": "e4b4df3a95f67c65cb4a6daff0baa26954ab622e88df84cd76f839daad601539",
}

REMOTES: dict[str, OnHub | InArchive] = {
    "pacs": OnHub(
        "flwrlabs/pacs",
        "394113073258ead631f617d2e13bb377c0715c4b",
        {
            "data/train-00000-of-00001.parquet": "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5"
        },
        size=191_395_900,
        terms="We know of no licence text. The images remain their owners'. The lists come from DeLightCMU/RSC (BSD-2-Clause).",
        citation='Li et al., "Deeper, Broader and Artier Domain Generalization", ICCV 2017.',
        lists_url="https://raw.githubusercontent.com/DeLightCMU/RSC/bf6d280c5d74910f009ea8963c59167252659666"
        "/Domain_Generalization/data/correct_txt_lists",
        lists=_PACS_LISTS,
    ),
    "officehome": OnHub(
        "flwrlabs/office-home",
        "2a083645e3177afbd91ba4fa2651238f8994d335",
        {
            "data/train-00000-of-00003.parquet": "a2519afebd495007309a3b8252a8f1eb8b1075c74a5e423fea54d24487e1edb1",
            "data/train-00001-of-00003.parquet": "8ce4a279c2fdf36ce3b84f3b00831c54ccc98dc0b4317af4891a819f6d66aab1",
            "data/train-00002-of-00003.parquet": "76eacc8b09fcf352e163a781c71460477462d246f842839bc977539444623330",
        },
        size=1_158_984_115,
        terms="Fair use, for non-commercial research and education only. The images remain their owners'.",
        citation='Venkateswara et al., "Deep Hashing Network for Unsupervised Domain Adaptation", CVPR 2017.',
    ),
    "office31": InArchive(
        "https://github.com/ceroo1005/DATL/archive/5ae2701151b690dc0b1794344cd88a758418f132.zip",
        "Office31",
        "25cc71558f23c2282a1e32d05ccaa53124252414833b372c4ff0b1a4643b84b7",
        size=82_588_870,
        terms="We know of no licence text. The images remain their owners'. This is the copy in ceroo1005/DATL.",
        citation='Saenko et al., "Adapting Visual Category Models to New Domains", ECCV 2010.',
    ),
}
