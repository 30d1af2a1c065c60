// Shortest paths in a random graph, by Dijkstra's algorithm with a binary heap.
#include "workload.h"

enum { PLACES = 24 * SCALE, ROADS = 4 * PLACES };

typedef struct Road {
    const struct Road *next;
    uint32_t to, length;
} Road;

typedef struct {
    uint32_t distance, place;
} Visit;

static Road roads[ROADS];
static const Road *first_road[PLACES];
static uint32_t distances[PLACES];
static Visit heap[ROADS + 2];
static uint32_t waiting;

static void push(Visit visit) {
    uint32_t at = ++waiting;
    for (; at > 1 && heap[at / 2].distance > visit.distance; at /= 2)
        heap[at] = heap[at / 2];
    heap[at] = visit;
}

static Visit pop(void) {
    const Visit nearest = heap[1], last = heap[waiting--];
    uint32_t at = 1;
    for (uint32_t child; (child = 2 * at) <= waiting; at = child) {
        child += child < waiting && heap[child + 1].distance < heap[child].distance;
        if (heap[child].distance >= last.distance)
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return nearest;
}

int main(void) {
    uint32_t state = first_state(), checksum = 0;
    for (uint32_t number = 0; number < ROADS; number++) {
        const uint32_t luck = next_random(&state), from = number % PLACES;
        roads[number] = (Road){first_road[from], (luck >> 16) * PLACES >> 16, 1 + luck % 128};
        first_road[from] = &roads[number];
    }
    // Zero is for a place that no road has reached yet.
    push((Visit){distances[0] = 1, 0});
    while (waiting) {
        const Visit visit = pop();
        if (visit.distance != distances[visit.place])
            continue;
        for (const Road *road = first_road[visit.place]; road; road = road->next)
            if (!distances[road->to] || visit.distance + road->length < distances[road->to])
                push((Visit){distances[road->to] = visit.distance + road->length, road->to});
    }
    for (int place = 0; place < PLACES; place++)
        checksum = fold(checksum, distances[place]);
    print_checksum(checksum);
}
