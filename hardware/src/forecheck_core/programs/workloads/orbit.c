// Bodies that attract each other in a plane, with a float division for each pair.
#include "workload.h"

enum { BODIES = 8, STEPS = 10 * SCALE };

static struct {
    float x, y, dx, dy;
} bodies[BODIES];

int main(void) {
    uint32_t state = first_state(), checksum = 0;
    for (int i = 0; i < BODIES; i++) {
        bodies[i].x = next_random(&state) >> 24;
        bodies[i].y = next_random(&state) >> 24;
    }
    for (int step = 0; step < STEPS; step++)
        for (int i = 0; i < BODIES; i++) {
            for (int j = i + 1; j < BODIES; j++) {
                const float x = bodies[j].x - bodies[i].x, y = bodies[j].y - bodies[i].y;
                const float pull = 4 / (x * x + y * y + 16);
                bodies[i].dx += x * pull, bodies[i].dy += y * pull;
                bodies[j].dx -= x * pull, bodies[j].dy -= y * pull;
            }
            bodies[i].x += bodies[i].dx, bodies[i].y += bodies[i].dy;
            checksum = fold(checksum, (int32_t)(bodies[i].x * 256));
        }
    print_checksum(checksum);
}
