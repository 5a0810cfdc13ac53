#!/usr/bin/env bash
# Download the text and code that the shipped heads' prompts are made from, into ./sources.
# Run it in an empty folder on Debian 12. docs/forging.md credits the sources.
set -euo pipefail

get() { # a GitHub repository, a commit and folder in it, the source's name, and its files' suffix
  [ -d "downloads/$3" ] || git clone -q --bare "https://github.com/$1" "downloads/$3"
  mkdir -p "sources/$3"
  git -C "downloads/$3" archive "$2" "*.$4" | tar x -C "sources/$3"
}
get philschatz/astronomy-book ff8ede5:contents astronomy md
get philschatz/biology-concepts-book beab455:contents biology md
get philschatz/economics-book d3f319e:contents economics md
get philschatz/psychology-book aa152d6:contents psychology md
get philschatz/sociology-book 8f29e07:contents sociology md
get philschatz/us-history-book 635ed59:contents us-history md
get standardebooks/arthur-conan-doyle_the-adventures-of-sherlock-holmes 23b2b6e:src/epub/text holmes xhtml
get standardebooks/l-frank-baum_the-wonderful-wizard-of-oz 8d8c2b2:src/epub/text oz xhtml
get TheAlgorithms/Python f5988cc09 algorithms-python py
get TheAlgorithms/Java 9d05db2d1:src/main algorithms-java java

(cd downloads && apt-get download wordnet-base node-lodash libpython3.11-stdlib golang-1.19-src)
for package in downloads/*.deb; do dpkg -x "$package" downloads; done
mkdir -p sources/{go,lodash,wordnet,python-stdlib}
cp -r downloads/usr/lib/python3.11/. sources/python-stdlib
cp -r downloads/usr/share/go-1.19/src/{bufio,container,encoding/csv,net/url,path,sort,strings} sources/go
cp downloads/usr/share/nodejs/lodash/lodash.js sources/lodash

# A file with a heading and a definition for the first sense of each noun that WordNet has seen in use.
awk 'NR == FNR { if (/^[a-z]/ && $(6 + $4) > 0) words[$(7 + $4)] = $1; next }
    $1 in words { word = words[$1]; file = "sources/wordnet/" $1 ".md"
        gsub("_", " ", word); sub(/.*\| /, ""); sub(/;.*| +$/, "")
        print "# " word "\n\nThe term \"" word "\" means " $0 "." >file; close(file) }' \
  downloads/usr/share/wordnet/{index,data}.noun

python3 "$(dirname "$0")/benchmark_subjects.py" sources
