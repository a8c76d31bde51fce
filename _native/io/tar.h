// Lists the samples of a tar file in WebDataset's layout: members whose names agree up to the first dot of
// the last component make one sample. It reads ustar, GNU and pax headers, and trusts none of them.
#pragma once

#include <algorithm>
#include <charconv>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "io/file_range.h"

namespace io::tar {

enum Outcome { WHOLE, READ_ERROR, BAD_HEADER, CUT_SHORT, NO_END, ZEROS, SPARSE, REPEATED };

constexpr size_t MOST_ENDINGS = 1000;  // with more, the scan stops early

constexpr int64_t NOT_A_LABEL = INT64_MIN;

struct Member {
    uint64_t offset, size;
    int64_t label;  // its contents, if it is a class label
    uint32_t fingerprint;
    uint32_t sample, ending;  // indices into the keys and the endings
    uint32_t unused;
};

struct Index {
    std::vector<Member> members;
    std::string keys;  // each ends with a zero
    std::vector<std::string> endings;
    uint32_t samples = 0;
    uint64_t position = 0;  // of the header that was read last
    std::string name;       // REPEATED: the member's
    int error = 0;          // READ_ERROR: the errno
};

using Text = std::string_view;

inline Text up_to_zero(Text text) { return text.substr(0, text.find('\0')); }
inline bool starts_with(Text text, Text start) { return text.substr(0, start.size()) == start; }

template <class Integer>
bool parse_integer(Text text, int base, Integer* value) {
    size_t first = text.find_first_not_of(" \t\r\n"), last = text.find_last_not_of(" \t\r\n");
    if (first == Text::npos) return false;
    auto [end, error] = std::from_chars(text.data() + first, text.data() + last + 1, *value, base);
    return error == std::errc() && end == text.data() + last + 1;
}

// Octal digits; or, for what is too large for those, a first byte of 0x80 and then big-endian bytes.
inline bool parse_field(Text field, uint64_t* value) {
    *value = 0;
    if (uint8_t(field[0]) != 0x80) {
        field = up_to_zero(field);
        return field.find_first_not_of(' ') == Text::npos || parse_integer(field, 8, value);
    }
    for (uint8_t byte : field.substr(1)) {
        if (*value >> 55) return false;
        *value = *value << 8 | byte;
    }
    return true;
}

struct Header {
    char block[TAR_BLOCK];

    Text field(size_t at, size_t length) const { return {block + at, length}; }
    char type() const { return block[156]; }
    Text link() const { return up_to_zero(field(157, 100)); }
    bool is_blank() const { return field(0, TAR_BLOCK).find_first_not_of('\0') == Text::npos; }
    bool size(uint64_t* value) const { return parse_field(field(124, 12), value); }

    std::string name() const {
        std::string name(up_to_zero(field(0, 100)));
        bool has_prefix = field(257, 6) == Text("ustar\0", 6) && block[345];
        return has_prefix ? std::string(up_to_zero(field(345, 155))) + "/" + name : name;
    }

    // The checksum's own field counts as spaces. Some old programs added the bytes as signed.
    bool is_sound() const {
        int sum = 8 * ' ', high = 0;
        for (uint8_t byte : block) sum += byte, high += byte >> 7;
        for (uint8_t byte : field(148, 8)) sum -= byte, high -= byte >> 7;
        uint64_t stored;
        return parse_field(field(148, 8), &stored) &&
               (int64_t(stored) == sum || int64_t(stored) == sum - 256 * high);
    }
};

// What earlier headers say about the next member.
struct Overrides {
    std::string name, link;
    bool has_size = false, is_sparse = false;
    uint64_t size = 0;

    // Each record is "<its length> <keyword>=<value>\n".
    bool read_pax(Text records) {
        while (!records.empty() && records[0]) {
            size_t space = records.find(' '), length;
            if (space == Text::npos || !parse_integer(records.substr(0, space), 10, &length)) return false;
            if (length > records.size() || length < space + 2) return false;
            Text record = records.substr(space + 1, length - space - 2);
            records.remove_prefix(length);
            size_t equals = record.find('=');
            if (equals == Text::npos) return false;
            Text keyword = record.substr(0, equals), value = up_to_zero(record.substr(equals + 1));
            if (keyword == "path") name = value;
            if (keyword == "linkpath") link = value;
            if (keyword == "size" && !(has_size = parse_integer(value, 10, &size))) return false;
            is_sparse |= starts_with(keyword, "GNU.sparse.");
        }
        return true;
    }
};

// "./a" and "a" are one file.
inline Text without_leading_dots(Text name) {
    while (starts_with(name, "./") || starts_with(name, "../")) name.remove_prefix(name.find('/') + 1);
    return name;
}

// Dot files, the resource forks that macOS adds, and WebDataset's own "__name__" entries.
inline bool is_hidden(Text name) {
    Text last = name.substr(name.rfind('/') + 1), first = name.substr(0, name.find('/'));
    bool is_metadata =
        first.size() >= 4 && starts_with(first, "__") && first.substr(first.size() - 2) == "__";
    return starts_with(last, ".") || is_metadata || first == "__MACOSX" ||
           name.find("/__MACOSX/") != Text::npos;
}

inline size_t count_hidden_folders(Text name) {
    size_t count = 0;
    for (size_t slash; (slash = name.find('/')) != Text::npos; name.remove_prefix(slash + 1))
        count += name[0] == '.' && name.substr(0, slash).find_first_not_of('.') != Text::npos;
    return count;
}

class Scanner {
public:
    // Members that lie inside more than `hidden_folders` hidden folders are passed over.
    Scanner(int descriptor, uint64_t file_size, size_t hidden_folders, Index* index)
        : descriptor(descriptor), file_size(file_size), hidden_folders(hidden_folders), index(*index) {}

    size_t fewest_hidden_folders = SIZE_MAX;  // around any member

    Outcome scan() {
        Overrides next;
        uint64_t blank = 0;  // the bytes of blank blocks that have come since the last member
        for (uint64_t at = 0; at < file_size;) {
            if (index.endings.size() > MOST_ENDINGS) return WHOLE;
            Header header = {};
            size_t present = std::min<uint64_t>(TAR_BLOCK, file_size - at);
            if (!read(header.block, present, at)) return READ_ERROR;
            if (header.is_blank()) {
                if (!blank) index.position = at;
                at += TAR_BLOCK;
                if ((blank += TAR_BLOCK) > END_MARKER + LARGEST_RECORD) return ZEROS;
                continue;
            }
            if (!is_padding(blank, at)) return ZEROS;
            uint64_t size;
            bool is_header = present == TAR_BLOCK && header.is_sound() && header.size(&size);
            // POSIX leaves the rest of the last record undefined.
            if (!is_header && blank >= END_MARKER && is_end_in_last_record()) return WHOLE;
            index.position = at;
            if (present < TAR_BLOCK && at) return CUT_SHORT;
            if (!is_header || blank == TAR_BLOCK) return BAD_HEADER;
            if (blank) by_name.clear(), by_key.clear();  // another archive was appended, as by cat
            blank = 0;
            at += TAR_BLOCK;

            char type = header.type();
            bool describes_next = type == 'x' || type == 'X' || type == 'L' || type == 'K';
            if (next.has_size && !describes_next) size = next.size;
            if (type >= '1' && type <= '6') size = 0;  // links, devices and folders have no data
            if (size > file_size - at) return CUT_SHORT;
            Outcome outcome =
                describes_next ? read_overrides(type, at, size, &next) : add(header, at, size, next);
            if (outcome != WHOLE) return outcome;
            if (!describes_next) next = {};
            at += (size + TAR_BLOCK - 1) / TAR_BLOCK * TAR_BLOCK;
            if (at > file_size) return CUT_SHORT;
        }
        return !blank ? NO_END : is_padding(blank, file_size) ? WHOLE : ZEROS;
    }

private:
    // An archive ends with two blank blocks, and is then padded to a whole number of records.
    static constexpr uint64_t END_MARKER = 2 * TAR_BLOCK, USUAL_RECORD = 20 * TAR_BLOCK;
    static constexpr uint64_t LARGEST_RECORD = 4 << 20;
    static constexpr size_t LARGEST_OVERRIDE = 16 << 20, LONGEST_LABEL = 64;
    static constexpr Text BYTE_ORDER_MARK = "\xEF\xBB\xBF";

    struct File {
        Member member;
        size_t entry;  // in the index's members
        bool is_replaced;
    };

    struct Sample {
        uint32_t number;
        std::vector<uint32_t> endings;
    };

    // Whether `blank` bytes of zeros that stop at `end` are an archive's end, and not a gap that a download
    // has left. Records of other sizes than the usual one are powers of two.
    static bool is_padding(uint64_t blank, uint64_t end) {
        uint64_t largest_power_of_two = end & -end;
        return blank <= END_MARKER + std::max(USUAL_RECORD, largest_power_of_two);
    }

    bool is_end_in_last_record() const {
        return file_size % USUAL_RECORD == 0 && file_size - index.position - END_MARKER < USUAL_RECORD;
    }

    // Through a small buffer, since headers and labels often follow one another.
    bool read(char* target, size_t nbytes, uint64_t offset) {
        if (nbytes > sizeof buffer) return !(index.error = read_exactly(descriptor, target, nbytes, offset));
        if (offset < buffered_from || offset + nbytes > buffered_from + buffered) {
            buffered_from = offset;
            buffered = std::min<uint64_t>(sizeof buffer, file_size - offset);
            if ((index.error = read_exactly(descriptor, buffer, buffered, offset))) return false;
        }
        std::memcpy(target, buffer + (offset - buffered_from), nbytes);
        return true;
    }

    Outcome read_overrides(char type, uint64_t offset, uint64_t size, Overrides* next) {
        if (size > LARGEST_OVERRIDE) return BAD_HEADER;
        std::string text(size, '\0');
        if (!read(text.data(), size, offset)) return READ_ERROR;
        if (type == 'L') next->name = up_to_zero(text);
        else if (type == 'K') next->link = up_to_zero(text);
        else if (!next->read_pax(text)) return BAD_HEADER;
        return WHOLE;
    }

    Outcome add(const Header& header, uint64_t offset, uint64_t size, const Overrides& given) {
        char type = header.type();
        if (type == 'S' || given.is_sparse) return SPARSE;
        std::string name = given.name.empty() ? header.name() : given.name;
        Member member = {offset, size, NOT_A_LABEL,
                         fingerprint_of(reinterpret_cast<const uint8_t*>(header.block))};
        if (type == '1') {  // tar stores a file that has several names only once
            std::string link = given.link.empty() ? std::string(header.link()) : given.link;
            auto original = by_name.find(std::string(without_leading_dots(link)));
            if (original == by_name.end()) return WHOLE;
            member = original->second.member;
        } else if (type != '0' && type != '\0' && type != '7') {
            return WHOLE;
        }
        Text path = without_leading_dots(name);
        auto [known, is_new] = by_name.try_emplace(std::string(path));
        File& file = known->second;
        if (!is_new && file.member.offset == member.offset) return WHOLE;  // it was named to tar twice
        file.member = member;

        size_t dot = path.find('.', path.rfind('/') + 1), depth = count_hidden_folders(path);
        if (dot == Text::npos || is_hidden(path)) return WHOLE;
        fewest_hidden_folders = std::min(fewest_hidden_folders, depth);
        if (depth > hidden_folders) return WHOLE;
        dot += name.size() - path.size();
        std::string ending = name.substr(dot + 1);
        for (char& letter : ending) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
        if (ending.substr(ending.rfind('.') + 1) == "cls" && member.size <= LONGEST_LABEL) {
            char text[LONGEST_LABEL];
            if (!read(text, member.size, member.offset)) return READ_ERROR;
            Text label(text, member.size);
            if (starts_with(label, BYTE_ORDER_MARK)) label.remove_prefix(BYTE_ORDER_MARK.size());
            if (!parse_integer(label, 10, &member.label)) member.label = NOT_A_LABEL;
        }
        if (!is_new) return replace(file, member, name);
        file.entry = index.members.size();
        file_under(name.substr(0, dot), ending, member);
        return WHOLE;
    }

    // A later member of the same name is an update, as `tar -r` makes one. But if that goes for all of a
    // sample's members, it may as well be another sample under the same key, which WebDataset allows.
    Outcome replace(File& file, Member member, const std::string& name) {
        Member& earlier = index.members[file.entry];
        member.sample = earlier.sample, member.ending = earlier.ending;
        earlier = member;
        if (std::exchange(file.is_replaced, true) || --original_members[member.sample]) return WHOLE;
        index.name = name;
        return REPEATED;
    }

    // A sample's members need not be neighbours. "a.JPG" after "a.jpg" begins another sample.
    void file_under(const std::string& key, const std::string& ending, Member member) {
        auto [known, is_new_ending] = endings.try_emplace(ending, index.endings.size());
        if (is_new_ending) index.endings.push_back(ending);
        member.ending = known->second;

        auto [latest, is_new_key] = by_key.try_emplace(std::string(without_leading_dots(key)));
        std::vector<uint32_t>& present = latest->second.endings;
        if (is_new_key || std::count(present.begin(), present.end(), member.ending)) {
            latest->second = {index.samples++, {}};
            index.keys.append(key).push_back('\0');
            original_members.push_back(0);
        }
        present.push_back(member.ending);
        member.sample = latest->second.number;
        original_members[member.sample]++;
        index.members.push_back(member);
    }

    int descriptor;
    uint64_t file_size;
    size_t hidden_folders;
    Index& index;
    std::vector<uint32_t> original_members;  // of each sample, those that have not been replaced
    std::unordered_map<std::string, File> by_name;
    std::unordered_map<std::string, Sample> by_key;
    std::unordered_map<std::string, uint32_t> endings;
    char buffer[4096];
    uint64_t buffered_from = 0, buffered = 0;
};

// Throws only std::bad_alloc.
inline Outcome scan(int descriptor, uint64_t file_size, Index* index) {
    Scanner scanner(descriptor, file_size, 0, index);
    Outcome outcome = scanner.scan();
    if (outcome != WHOLE || index->samples || scanner.fewest_hidden_folders == SIZE_MAX) return outcome;
    // The whole data set lies in a hidden folder, such as ~/.cache.
    return Scanner(descriptor, file_size, scanner.fewest_hidden_folders, index).scan();
}

}  // namespace io::tar
