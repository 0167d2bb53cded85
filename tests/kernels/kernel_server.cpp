// The native module as a program, for builds that Python cannot load: another processor's, or a sanitizer's.
// remote_kernels.py talks to it over pipes. Each buffer gets an allocation of exactly its size.
//
//   greeting:  text of backend names
//   request:   text of the entry's name, count, and for each argument a kind and its number or bytes
//   reply:     text of the error or none, result, and the bytes of each buffer that the call changed
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "arguments.h"

namespace {

using int8::Size;

enum Kind : Size { kNumber, kReadOnly, kWritable };

void receive(void* to, std::size_t bytes) {
    if (bytes && std::fread(to, bytes, 1, stdin) != 1) std::exit(0);
}

template <class T>
T receive() {
    T value;
    receive(&value, sizeof value);
    return value;
}

std::string receive_text() {
    std::string text(receive<Size>(), '\0');
    receive(text.data(), text.size());
    return text;
}

void send(Size value) { std::fwrite(&value, sizeof value, 1, stdout); }

void send(const void* data, Size bytes) {
    send(bytes);
    std::fwrite(data, 1, bytes, stdout);
}

void serve(const int8::Entry& entry) {
    std::vector<int8::Argument> list(receive<Size>());
    std::vector<std::unique_ptr<char[]>> buffers;
    std::vector<std::string> before;
    for (int8::Argument& argument : list) {
        const Size kind = receive<Size>();
        if (kind == kNumber) {
            argument.number = receive<double>();
            continue;
        }
        const std::string& bytes = before.emplace_back(receive_text());
        char* buffer = buffers.emplace_back(new char[bytes.size()]).get();
        argument = {0, std::memcpy(buffer, bytes.data(), bytes.size()), Size(bytes.size()),
                    kind == kWritable};
    }
    Size result = 0;
    std::string error;
    try {
        int8::Arguments arguments(list);
        result = entry.call(arguments);
    } catch (const std::invalid_argument& refusal) {
        error = refusal.what();
    }
    send(error.data(), error.size());
    send(result);
    for (std::size_t i = 0; i < buffers.size(); ++i) {
        const bool changed = std::memcmp(buffers[i].get(), before[i].data(), before[i].size()) != 0;
        send(buffers[i].get(), changed ? before[i].size() : 0);
    }
}

}  // namespace

int main() {
    std::string names;
    const auto backends = int8::host_backends();
    for (Size i = 0; i < backends.size; ++i) names += std::string(backends.data[i]->name) + " ";
    send(names.data(), names.size());
    const int8::Entry *first = int8::kEntries.data, *last = first + int8::kEntries.size;
    while (std::fflush(stdout) == 0) {
        const std::string name = receive_text();
        const auto* entry =
            std::find_if(first, last, [&](const int8::Entry& entry) { return name == entry.name; });
        if (entry == last) break;
        serve(*entry);
    }
    return 1;
}
